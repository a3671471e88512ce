"""The lab: a real cloud of many processes on one machine. See tools/lab."""
