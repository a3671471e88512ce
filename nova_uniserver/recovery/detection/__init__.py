"""Detects hosts that have gone silent."""
