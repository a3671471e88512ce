"""Fences hosts, confirms that they stay off, and releases those that return."""
