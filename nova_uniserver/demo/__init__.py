"""The embedded cloud: real Nova and placement in one process, on fake machines."""

import gc

from nova_uniserver.compat import threads

# Nova's many lasting objects make each full collection slow.
gc.set_threshold(50_000)
threads.prefer_threads()

import nova.tests.functional  # noqa: E402, F401
