"""Reads what ties the servers of a host to its lost availability zone."""

from collections.abc import Collection, Mapping
from typing import Any

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import zones
from nova_uniserver.policy.recovery.zones import ZoneLoss, ZoneServer
from nova_uniserver.policy.scheduling import refusals
from nova_uniserver.status.groups import AffinityGroups

#: The first microversion that tells whether a server is pinned to a zone.
PINNED_ZONE = "2.96"
_PIN = "pinned_availability_zone"


class ZoneTieReader:
    def __init__(self, compute: ComputeApi) -> None:
        # An older Nova answers through the translator, and shows no pin.
        self._api = ComputeApi(compute.access, PINNED_ZONE)
        self._groups = AffinityGroups(compute, once=True)

    def read(
        self, host: str, ties: ZoneLoss, servers: Collection[tuple[Server, str]]
    ) -> dict[str, Reason]:
        """Return why servers must stay. Each comes with the fault of a refused try.

        Pins are read each time, since removing one changes nothing else of a server.
        """
        if not servers:
            return {}
        query = {"all_tenants": "1", "host": host}
        listed = self._api.pages("/servers/detail", query, "servers", "id")
        views = {each["id"]: each for each in listed}
        facts = {
            each.id: ZoneServer(
                _pinned(views.get(each.id) or self._view(each.id)),
                each.has_volumes,
                each.on_volumes,
                stopped=each.state == "stopped",
                refusal=refusals.rule_in(fault) or "",
            )
            for each, fault in servers
        }
        tied = zones.obstacles(facts, {}, ties)
        return zones.obstacles(facts, self._groups.by_member(tied), ties)

    def _view(self, server: str) -> Mapping[str, Any]:
        """Return a server that the list has left out, and so may well be pinned."""
        return dict(self._api.call("GET", f"/servers/{server}")["server"])


def _pinned(view: Mapping[str, Any]) -> bool | None:
    if _PIN not in view:
        return None
    # A forced migration can have taken it out of the zone that it is pinned to.
    return bool(view[_PIN] == view["OS-EXT-AZ:availability_zone"])
