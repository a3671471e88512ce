"""Decides a host's state from its errors."""
