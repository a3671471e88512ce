"""One module for each finding of `check`."""
