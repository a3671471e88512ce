"""Fence devices: their file, their agents, and which of them can be believed."""
