"""Watches a host's shared storage, its guests on that storage, and its local disks."""
