"""The clients of OpenStack's APIs, and the marks kept in Nova."""
