"""Keeps an outage of the message queue from hanging Nova's connection to libvirt.

On native threads Nova 34 handles a guest's event in libvirt's event loop, and calls the
conductor there. While that call waits, nobody answers libvirtd's keepalives, so
libvirtd closes the connection. The next caller gets the close callback while it holds
Nova's connection lock, and waits for that lock for ever. The heartbeats go on
meanwhile.
"""

import functools
import threading
from concurrent import futures
from typing import Any

from nova_uniserver.compat import threads


def prevent_deadlock(driver: Any) -> None:
    """Handle guests' events in order on another thread. Call it before init_host."""
    host: Any = getattr(driver, "_host", None)
    if threads.green() or not hasattr(host, "_wrapped_conn_lock"):
        return
    host._wrapped_conn_lock = threading.RLock()
    worker = futures.ThreadPoolExecutor(1, "uniserver-guest-events")
    handle = host._lifecycle_event_handler
    host._lifecycle_event_handler = functools.partial(worker.submit, handle)
