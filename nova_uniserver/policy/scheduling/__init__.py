"""Decides where a server goes, and who is evicted for it."""
