"""Tests that an operator can point at a staging cloud."""
