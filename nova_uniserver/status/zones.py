"""What becomes of the hosts and servers of an availability zone that is lost.

It only reads. The calls grow with the zone's hosts, but not with their servers, apart
from those that are in a task or in an unusual state.
"""

import dataclasses
import enum
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent import futures
from typing import Any, NamedTuple

from nova_uniserver import clock, conf
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import Order, RecoveryRecord
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation, zones
from nova_uniserver.policy.recovery.evacuation import EvacuationNeed
from nova_uniserver.policy.recovery.zones import ZoneLoss
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview

_READERS = 8
# The report intervals within which a host that is alive has sent a heartbeat.
_INTERVALS = 2.5
# Nova's default, for a host that publishes none.
_REPORT_INTERVAL = 10


class ZoneOutcome(enum.StrEnum):
    EVACUATE = "evacuate"
    #: It is evacuated once its host's pause has ended.
    WAIT = "wait"
    PINNED = "pinned"
    #: It could not be evacuated within its zone either.
    STRANDED = "stranded"
    LEFT = "left"


class ZoneRow(NamedTuple):
    server: Server
    priority: int
    outcome: ZoneOutcome
    reason: Reason | None = None


def members(api: ComputeApi) -> dict[str, str]:
    """Return the zone of each host that is not in the default one. It needs no cell."""
    return {
        host: each["availability_zone"]
        for each in api.call("GET", "/os-aggregates")["aggregates"]
        for host in (each["hosts"] if each["availability_zone"] else ())
    }


class Zone:
    def __init__(self, overview: FleetOverview, name: str) -> None:
        self._overview, fleet = overview, overview.hosts.values()
        self.hosts = [each for each in fleet if each.service.zone == name]
        #: The hosts of the other zones, apart from those that are lost too.
        self.others = [
            each
            for each in fleet
            if each.service.zone != name
            and not (each.fenced and each.recovery and each.recovery.zone)
        ]
        stores = {each.status.store for each in self.others}
        self._ties = {
            each.name: zones.loss(
                each.status.store,
                stores,
                zoned_volumes=_has_zoned_volumes(each),
            )
            for each in self.hosts
        }

    def beating(self) -> list[str]:
        """Return the hosts that still have a heartbeat.

        Nova shows a host that is forced down as down, whether or not it has one. If its
        service has changed lately, this waits for the time of the next heartbeats.
        """
        if up := [each.name for each in self.hosts if each.service.up]:
            return up
        # Nova's times are compared only with each other.
        stamps = (h.service.stamp for h in self.others if h.alive and h.service.stamp)
        latest = max(map(times.seconds, stamps), default=0.0)
        recent = {
            each.service.id: each
            for each in self.hosts
            if each.service.forced_down
            and each.service.stamp
            and latest - times.seconds(each.service.stamp) < _patience(each)
        }
        if not recent:
            return []
        time.sleep(max(map(_patience, recent.values())))
        return [
            each.host
            for each in self._overview.api.services()
            if each.id in recent and each.stamp != recent[each.id].service.stamp
        ]

    def orders(self) -> dict[str, Order]:
        """Return the orders that are neither stored nor carried out yet, by host."""
        stored, found = self._overview.marks.orders, {}
        for host in self.hosts:
            ties, record = self._ties[host.name], host.recovery
            order = Order(host.service.stamp, confirm_off=True, zone=ties)
            off = host.fenced and host.service.forced_down
            if stored.get(host.name) != order and not (
                off and record and record.zone == ties
            ):
                found[host.name] = order
        return found

    def plan(self) -> list[ZoneRow]:
        """Return all servers, with those that leave first and in their order."""
        overview, options = self._overview, self._overview.options
        ties = self._ties
        evacuees = EvacueeReader(
            _FewCalls(overview.api, self.hosts, ties),
            conf.priority.settings(options),
            conf.auth.environment(options),
            user=overview.marks.user,
        )
        settings, now = conf.evacuation.settings(options), clock.now()

        def read(host: HostOverview) -> list[ZoneRow]:
            record = host.recovery or RecoveryRecord(host.service.id, now)
            record = dataclasses.replace(record, zone=ties[host.name])
            return [
                ZoneRow(
                    each.server,
                    each.case.rank.priority,
                    *_outcome(
                        each, host, evacuation.judge(each.case, ties, now, settings)
                    ),
                )
                for each in evacuees.of(host.name, record)
            ]

        with futures.ThreadPoolExecutor(_READERS) as pool:
            rows = [row for found in pool.map(read, self.hosts) for row in found]
        order = list(ZoneOutcome)
        return sorted(
            rows, key=lambda r: (order.index(r.outcome), -r.priority, r.server.id)
        )


def _outcome(
    each: Evacuee, host: HostOverview, verdict: evacuation.EvacuationVerdict
) -> tuple[ZoneOutcome, Reason | None]:
    if each.unreadable:
        text = f"its history cannot be read: {each.unreadable}"
        return ZoneOutcome.STRANDED, Reason("history_unreadable", text)
    if why := verdict.obstacle:
        pinned = why == each.case.zone_tie
        return ZoneOutcome.PINNED if pinned else ZoneOutcome.STRANDED, why
    if verdict.need is EvacuationNeed.NOTHING:
        return ZoneOutcome.LEFT, Reason("not_running", "it is not meant to run")
    why = evacuation.host_obstacle(fenced=True, paused=bool(host.paused_until))
    return ZoneOutcome.WAIT if why else ZoneOutcome.EVACUATE, why


def _has_zoned_volumes(host: HostOverview) -> bool:
    published = host.summary.settings if host.summary else {}
    return published.get(conf.shared.CROSS_AZ_ATTACH) == "false"


def _patience(host: HostOverview) -> float:
    interval = host.summary.report_interval if host.summary else _REPORT_INTERVAL
    # Nova keeps whole seconds.
    return _INTERVALS * interval + 1


class _FewCalls(ComputeApi):
    """Leaves out the calls for one server that cannot change its outcome."""

    def __init__(
        self,
        api: ComputeApi,
        hosts: Iterable[HostOverview],
        ties: Mapping[str, ZoneLoss],
    ) -> None:
        super().__init__(api.access)
        self._sharing = {
            each.name
            for each in hosts
            if each.status.store and not ties[each.name].store
        }
        self._stopped: set[str] = set()

    def servers_on(self, host: str, expected: Collection[str] = ()) -> list[Server]:
        found = super().servers_on(host, expected)
        self._stopped.update(s.id for s in found if s.state == "stopped" and not s.task)
        return found

    def with_root_disk(self, server: Server) -> Server:
        matters = server.has_volumes and server.host not in self._sharing
        return super().with_root_disk(server) if matters else server

    def actions(self, server: str) -> Iterator[dict[str, Any]]:
        return iter(()) if server in self._stopped else super().actions(server)

    def migrations(self, **filters: str) -> list[dict[str, Any]]:
        stopped = filters.get("instance_uuid") in self._stopped
        return [] if stopped else super().migrations(**filters)
