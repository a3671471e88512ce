"""The embedded cloud, and the demo that runs on it."""
