"""Evacuates, drains and restores servers, in one order."""
