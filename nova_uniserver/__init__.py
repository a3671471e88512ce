"""Host-failure handling for unmodified Nova."""
