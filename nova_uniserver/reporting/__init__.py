"""Events, and their outlets: the log, notifications and metrics."""
