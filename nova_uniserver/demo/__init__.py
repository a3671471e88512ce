"""The embedded cloud: real Nova and placement in one process, on fake machines."""

import os

# Nova picks eventlet or threads once, on the import below. Its services use threads.
os.environ.setdefault("OS_NOVA_DISABLE_EVENTLET_PATCHING", "true")

import nova.tests.functional  # noqa: F401
