"""Horizon with our panel, hosts in trouble to look at, and a browser."""
