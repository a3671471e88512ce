"""Judges the host's health, stores it and publishes it."""
