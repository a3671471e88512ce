"""Evicts servers to make room for a newcomer."""
