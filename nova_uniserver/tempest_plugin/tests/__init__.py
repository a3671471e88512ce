"""The tests that tempest finds."""
