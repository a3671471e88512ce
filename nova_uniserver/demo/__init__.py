"""The embedded cloud: real Nova and placement in one process, on fake machines."""

import gc
import os

# Nova's many lasting objects make each full collection slow.
gc.set_threshold(50_000)
# Nova picks eventlet or threads once, on the import below. Its services use threads.
os.environ.setdefault("OS_NOVA_DISABLE_EVENTLET_PATCHING", "true")

import nova.tests.functional  # noqa: E402, F401
