"""Learns which guests a host has from its reports to Nova, where no probe can ask."""

import dataclasses

from nova_uniserver.recovery.detection.nodes import Nodes

# The first list that is new to us may have been made before we began to wait.
_LISTS_TO_AWAIT = 3


@dataclasses.dataclass(frozen=True)
class GuestReport:
    has_guest: bool
    #: The list was made after the question was first asked.
    current: bool


class GuestLists:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        #: By host and migration, the times of the lists that have been seen.
        self._seen: dict[tuple[str, str], set[float]] = {}

    def report(self, host: str, server: str, last_move: str) -> GuestReport | None:
        """Return what the host says of the server, or None if it publishes no list.

        Call it only once the server's own host is off, and no move can go on.
        """
        if not (guests := self._nodes.guests(host)):
            return None
        seen = self._seen.setdefault((host, last_move), set())
        if len(seen) < _LISTS_TO_AWAIT:
            seen.add(guests.listed)
        return GuestReport(server in guests.servers, len(seen) == _LISTS_TO_AWAIT)
