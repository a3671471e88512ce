"""A week of daily load, with and without the ways to save power."""
