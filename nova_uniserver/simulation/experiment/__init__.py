"""A simulated cloud, in which the policies compete."""
