"""Keeps migrations to and from this host safe, and repairs interrupted ones."""
