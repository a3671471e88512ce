"""The Horizon panel. It runs in Horizon, with the token of the logged-in admin."""
