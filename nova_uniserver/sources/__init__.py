"""Where error counts come from."""
