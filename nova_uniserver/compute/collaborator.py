"""What the parts of the compute manager share."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nova_uniserver.reporting import events

if TYPE_CHECKING:
    from nova_uniserver.compute.manager import UniServerComputeManager


class Collaborator:
    """A part of the compute manager with one job. A dry run calls none of them."""

    def __init__(self, manager: "UniServerComputeManager") -> None:
        self._manager, self._host = manager, manager.host
        self._context, self._settings = manager.admin_context, manager.settings
        self._executor = manager.executor


class ServerClaims:
    """Lets a request for a server wait for work that began before it.

    A claimant reads Nova's records after it has taken its claim, and so sees each
    request that did not see the claim.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._claims = collections.Counter[str]()

    @contextlib.contextmanager
    def claim(self, server: str, *, alone: bool = False) -> Iterator[None]:
        """Claim the server. Work that must be alone first waits for other claims."""
        with self._changed:
            self._changed.wait_for(lambda: not (alone and server in self._claims))
            self._claims[server] += 1
        try:
            yield
        finally:
            with self._changed:
                self._claims -= collections.Counter([server])
                self._changed.notify_all()

    def await_release(self, server: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: server not in self._claims)


@contextlib.contextmanager
def logging_failure(job: str) -> Iterator[None]:
    """Log a failure, and go on. If its cause lasts, Nova meets it as well."""
    try:
        yield
    except Exception:
        events.LOG.exception("Cannot %s:", job)
