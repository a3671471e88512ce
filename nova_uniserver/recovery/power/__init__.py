"""Saves power: parks idle hosts, governs the margins, and reads the meters."""
