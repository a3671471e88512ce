"""Runs the policy code outside a cloud."""
