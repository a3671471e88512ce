"""Keeps a server on this host if its QEMU dies before a live migration gets through.

Nova takes a guest that has stopped on the source for one that has arrived, and would
hand the destination a server without a guest.
"""

from collections.abc import Callable
from typing import Any

from nova_uniserver.compute.collaborator import Collaborator, ServerClaims
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health.guests import GuestState

Ending = Callable[..., None]


class CrashedMigrations(Collaborator):
    def __init__(self, manager: Any, domains: Any) -> None:
        super().__init__(manager)
        self._domains = domains
        #: The servers for which libvirt's call to migrate has not returned.
        self.transfers = ServerClaims()

    def migrate(
        self,
        instance: Any,
        destination: str,
        copy: Callable[[Ending], None],
        hand_over: Ending,
        roll_back: Callable[[], None],
    ) -> None:
        """Run the driver's copy, which calls its argument once the guest has gone."""
        server, rolled_back = instance.uuid, False

        def end(*args: Any, **more: Any) -> None:
            nonlocal rolled_back
            if self._is_dead(server):
                # Until then libvirt may still start the destination's copy.
                self.transfers.await_release(server)
                if not self._manager.interrupted._runs_on(instance, destination):
                    roll_back()
                    rolled_back = True
                    return
            hand_over(*args, **more)

        if self._is_dead(server):
            roll_back()
            return
        try:
            copy(end)
        except Exception:
            # Nova raises libvirt's error afterwards, and puts the server into ERROR.
            if not rolled_back:
                raise

    def _is_dead(self, server: str) -> bool:
        try:
            return self._domains.state(server) is GuestState.DEAD
        except Unreachable:
            # A fault of our own connection must not break a migration.
            return False
