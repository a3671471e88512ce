"""Reads what Nova's compute nodes tell about the hosts behind its compute services."""

import math
from collections.abc import Collection, Iterable, Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.placement import PlacementApi, short_name
from nova_uniserver.cloud.service import Service
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.recovery import fencing
from nova_uniserver.policy.recovery.fencing import Shutdown
from nova_uniserver.policy.recovery.verification import GuestReport
from nova_uniserver.recovery.detection.list_requests import ListRequests
from nova_uniserver.reporting.executor import Executor

# Seconds between two lists while a service has no node: at first, and at most.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 600.0
# Seconds after which a disabled host is checked again. Nova may have failed to show its
# node or its servers.
_RECHECK = 300.0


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
        #: The late and disabled hosts that have died, and when each was last checked.
        self._died: set[str] = set()
        self._checked: dict[str, float] = {}
        #: By host and migration, the times of the lists of guests that have been seen.
        self._lists: dict[tuple[str, str], set[float]] = {}
        self._requests = ListRequests(compute)

    def refresh(self, services: Collection[str]) -> None:
        """List the nodes if a service's is not known. The list is slow to make."""
        unknown = set(services) - self._nodes.keys() - self.bare_metal
        if not unknown <= self.nodeless:
            self._pause = _FIRST_PAUSE
        if not unknown or clock.monotonic() - self._listed < self._pause:
            return
        for view in self._compute.hypervisors():
            host = view["service"]["host"]
            if view["hypervisor_type"] == "ironic":
                self.bare_metal.add(host)
            else:
                self._nodes[host] = view["id"], view["hypervisor_hostname"]
        self.nodeless = unknown - self._nodes.keys() - self.bare_metal
        self._listed = clock.monotonic()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def shutdown(self, host: str) -> Shutdown:
        """Return whether a silent host announced its stop."""
        cpu_info = self.cpu_info(host)
        if cpu_info is None:
            return Shutdown.ANNOUNCED if self._has_trait(host) else Shutdown.UNKNOWN
        summary = host_summary.read(cpu_info)
        if summary and summary.stopped:
            return Shutdown.ANNOUNCED
        ours = summary and summary.announces_stop and not summary.status.dry_run
        return Shutdown.UNANNOUNCED if ours else Shutdown.UNKNOWN

    def answers_through_queue(self, host: str) -> bool:
        """Return whether the host's service answers a call. It may take a minute."""
        if (
            not (node := self._nodes.get(host))
            or not self._compute.is_newer_than_ocata()
        ):
            return False
        try:
            self._compute.call("GET", f"/os-hypervisors/{node[0]}/uptime")
        except Refused as error:
            # That refusal comes from the host's driver.
            return error.status == HTTPStatus.NOT_IMPLEMENTED
        except Unreachable:
            return False
        return True

    def is_disabled(self, service: Service) -> bool:
        """Return whether an operator has disabled the host, and it has not died."""
        return service.disabled_by_operator and service.host not in self._died

    def is_unchecked(self, service: Service) -> bool:
        """Return whether the host is disabled, and check_disabled has not judged it."""
        return service.disabled_by_operator and service.host not in self._checked

    def check_disabled(self, late: Iterable[Service], executor: Executor) -> None:
        """Find out which of the late hosts have died while they were disabled."""
        hosts = {each.host for each in late if each.disabled_by_operator}
        self._died &= hosts
        self._checked = {h: when for h, when in self._checked.items() if h in hosts}
        for host in hosts - self._died:
            if clock.monotonic() - self._checked.get(host, -math.inf) >= _RECHECK:
                with executor.isolating(host):
                    ran = any(each.running for each in self._compute.servers_on(host))
                    if fencing.died_while_disabled(self.shutdown(host), ran):
                        self._died.add(host)
                    self._checked[host] = clock.monotonic()

    def guest_report(self, host: str, server: str, move: str) -> GuestReport | None:
        """Return what the host tells Nova of the server, or None if it tells nothing.

        Call it only once the server's own host is off, and its last move cannot go on.
        """
        if not (guests := host_summary.read_guests(self.cpu_info(host))):
            return None
        seen = self._lists.setdefault((host, move), set())
        if len(seen) < host_summary.LISTS_TO_AWAIT:
            seen.add(guests.listed)
        current = len(seen) == host_summary.LISTS_TO_AWAIT
        if not current and (node := self._nodes.get(host)):
            self._requests.send(node[0])
        return GuestReport(server in guests.servers, current)

    def cpu_info(self, host: str) -> Mapping[str, Any] | None:
        """Return the node's cpu_info, or None if Nova cannot show it."""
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
