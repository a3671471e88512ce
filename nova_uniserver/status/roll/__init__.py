"""Takes the hosts of an aggregate through maintenance in turn."""
