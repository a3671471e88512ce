"""Every decision. No I/O, no clock, nothing of Nova or oslo."""
