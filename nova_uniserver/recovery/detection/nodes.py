"""Reads what Nova's compute nodes tell about the hosts behind its compute services."""

import enum
import math
import time
from collections.abc import Collection, Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.marks.host_summary import GuestList
from nova_uniserver.cloud.placement import PlacementApi, short_name
from nova_uniserver.exception import Refused

# Seconds between two lists while a service has no node: at first, and at most.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 600.0


class Shutdown(enum.Enum):
    """How a silent host has gone down."""

    ANNOUNCED = enum.auto()
    UNANNOUNCED = enum.auto()
    #: It runs stock Nova, an older release or a dry run, or Nova cannot show its node.
    UNKNOWN = enum.auto()


class Nodes:
    def __init__(self, compute: ComputeApi, placement: PlacementApi) -> None:
        self._compute, self._placement = compute, placement
        #: By host, the UUID and the name of its node.
        self._nodes: dict[str, tuple[str, str]] = {}
        #: The services that run Ironic's driver.
        self.bare_metal: set[str] = set()
        #: Those that had no node in the last list. A spare one of Ironic's has none.
        self.nodeless: set[str] = set()
        self._listed, self._pause = -math.inf, _FIRST_PAUSE

    def refresh(self, services: Collection[str]) -> None:
        """List the nodes if a service's is not known. The list is slow to make."""
        unknown = set(services) - self._nodes.keys() - self.bare_metal
        if not unknown <= self.nodeless:
            self._pause = _FIRST_PAUSE
        if not unknown or time.monotonic() - self._listed < self._pause:
            return
        for view in self._compute.hypervisors():
            host = view["service"]["host"]
            if view["hypervisor_type"] == "ironic":
                self.bare_metal.add(host)
            else:
                self._nodes[host] = view["id"], view["hypervisor_hostname"]
        self.nodeless = unknown - self._nodes.keys() - self.bare_metal
        self._listed = time.monotonic()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def shutdown(self, host: str) -> Shutdown:
        cpu_info = self._cpu_info(host)
        if cpu_info is None:
            return Shutdown.ANNOUNCED if self._has_trait(host) else Shutdown.UNKNOWN
        told = host_summary.read(cpu_info)
        if told and told.stopped:
            return Shutdown.ANNOUNCED
        ours = told and told.announces_stop and not told.status.dry_run
        return Shutdown.UNANNOUNCED if ours else Shutdown.UNKNOWN

    def guests(self, host: str) -> GuestList | None:
        return host_summary.read_guests(self._cpu_info(host))

    def _cpu_info(self, host: str) -> Mapping[str, Any] | None:
        """Return None if Nova cannot show the node, as when another cell is down."""
        if not (node := self._nodes.get(host)):
            return None
        try:
            view = self._compute.call("GET", f"/os-hypervisors/{node[0]}")
        except Refused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self._nodes.pop(host, None)
            return None
        return dict(view["hypervisor"]["cpu_info"] or {})

    def _has_trait(self, host: str) -> bool:
        """Return whether placement, which needs no cell, shows a clean stop."""
        if marks.STOPPED not in self._placement.traits(marks.STOPPED):
            return False
        stopped = self._placement.providers(marks.STOPPED).values()
        if node := self._nodes.get(host):
            return node[1] in stopped
        # A node usually has its host's name, with or without the domain.
        return short_name(host) in map(short_name, stopped)
