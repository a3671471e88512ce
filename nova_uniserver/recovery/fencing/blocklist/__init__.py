"""Cuts a dead host off from Ceph, where no device can cut its power."""
