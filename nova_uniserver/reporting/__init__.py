"""One event for each state change, action and alert."""
