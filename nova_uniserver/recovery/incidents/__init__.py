"""Keeps the records of recent incidents. No fence or move waits for anything here."""
