"""Decides how an interrupted move or eviction is repaired."""
