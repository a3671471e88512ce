"""Looks after the guests and disks on this host."""
