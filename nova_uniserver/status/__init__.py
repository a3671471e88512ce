"""Reads what the commands show and the recovery service acts on. It never writes."""
