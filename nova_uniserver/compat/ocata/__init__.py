"""What only Ocata needs."""
