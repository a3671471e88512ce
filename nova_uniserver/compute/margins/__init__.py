"""Sets the host's voltage margins."""
