"""Knows which servers are in which affinity group."""

import math
from collections.abc import Collection, Mapping

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.reporting.outage import Outage

# Seconds for which the list of groups is kept, unless a server is new.
_CACHE_TIME = 60.0
# The first microversion that shows a server's group.
_SERVER_GROUPS = "2.71"


class AffinityGroups:
    def __init__(self, compute: ComputeApi, *, once: bool = False) -> None:
        """A command lists the groups only once, however many hosts it shows."""
        self._compute, self._once, self._expires = compute, once, -math.inf
        self._outage = Outage(
            "nova-uniserver", "list the server groups", reason="groups"
        )
        self._groups: dict[str, str] = {}
        #: The servers that are known to be older than the list.
        self._covered: set[str] = set()

    def is_in_none(self, server: str) -> bool:
        """Return whether the server is known to be in no group, without any list."""
        try:
            view = self._compute.send(_SERVER_GROUPS, "GET", f"/servers/{server}")
        except (Refused, Unreachable):
            return False
        return bool(view["server"].get("server_groups") == [])

    def by_member(self, servers: Collection[str]) -> Mapping[str, str]:
        """Return the group of each member in the cloud, complete for these servers."""
        now = clock.monotonic()
        # Ocata's scheduler claims nothing, and so moves no group.
        if not (servers and self._compute.is_newer_than_ocata()):
            return {}
        complete = self._once or self._covered.issuperset(servers)
        if now >= self._expires or not complete:
            try:
                self._groups = {
                    member: view["id"]
                    for view in self._compute.server_groups()
                    if view["policy"] == "affinity"
                    for member in view["members"]
                }
            except (Refused, Unreachable) as error:
                # Nova fails if any member's cell does. Servers must still leave, and
                # the scheduler keeps a group together.
                self._outage.failed(error)
            else:
                self._outage.worked()
            if now >= self._expires:
                self._covered, self._expires = set(), now + _CACHE_TIME
            self._covered.update(servers)
        return self._groups
