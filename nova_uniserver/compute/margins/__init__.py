"""Finds and sets the host's voltage margins."""
