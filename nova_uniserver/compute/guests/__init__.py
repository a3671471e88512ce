"""Manages the guests and disks on this host."""
