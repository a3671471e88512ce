"""Decides which hosts are fenced, and which servers are moved in which order."""
