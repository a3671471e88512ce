"""The one client of the compute and placement APIs, and the marks kept in Nova."""
