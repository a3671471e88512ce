"""Repairs what an interrupted move or eviction has left behind."""
