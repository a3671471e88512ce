"""Keeps evacuations to and from this host safe."""
