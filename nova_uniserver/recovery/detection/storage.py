"""Finds the hosts that have lost their storage, and gathers the evidence on them.

While no host has, a round is one small query to placement.
"""

import contextlib
import dataclasses
import itertools
import math
import operator
import threading
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.health.storage import GuestVerdict, StorageReport
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import storage
from nova_uniserver.policy.recovery.storage import (
    ANY_STORE,
    LostHost,
    Proof,
    StorageSettings,
    StorageSnapshot,
)
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot, HeartbeatMonitor
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

# The most hosts that a round reads: lost ones, and candidates for witnesses.
_MAX_LOST, _MAX_CANDIDATES = 64, 20
# The witnesses of a store beyond max_lost, since some may not report.
_SPARE_WITNESSES = 3
# The servers of a lost host whose disk counters are read.
_SAMPLED_SERVERS = 3
# The most of the time for which the query for traits may keep an API worker busy.
_BUSY_SHARE = 0.05
# Seconds that a round may be late before its evidence is void.
_SLACK = 10.0


class _Reading(NamedTuple):
    host: str
    #: Empty for stock Nova, an older release and a dry run.
    report: StorageReport


@dataclasses.dataclass
class StorageMonitor:
    _compute: ComputeApi
    _placement: PlacementApi
    _heartbeat_monitor: HeartbeatMonitor
    _executor: Executor
    _settings: StorageSettings

    def __post_init__(self) -> None:
        #: The last round's result and when it expires. Other threads read both.
        self._last = StorageSnapshot(), -math.inf
        #: The host of each provider that has been read.
        self._hosts: dict[str, str] = {}
        #: When each provider was last tried as a witness.
        self._tried: dict[str, float] = {}
        #: For fenced hosts, when they last examined their guests before the fence.
        self._before_fence: dict[str, float] = {}
        self._counters: dict[str, _DiskCounters] = {}
        self._alerted_hosts, self._alerted_stores = set[str](), set[str]()

    def run(self) -> float:
        """Observe and alert once. Return the seconds until the next round."""
        interval = self._settings.probe_interval
        if not (fleet := self._heartbeat_monitor.snapshot):
            return interval
        before, began = self._current(), clock.monotonic()
        providers = self._lost_providers()
        # On Ocata that query lists all hypervisors.
        pause = max(
            interval, min((clock.monotonic() - began) / _BUSY_SHARE, 6 * interval)
        )
        snapshot = self._observe(before, providers, fleet, search=True)
        self._last = snapshot, clock.monotonic() + 2 * pause + _SLACK
        self._sample_counters(snapshot)
        self._alert(snapshot)
        return pause

    def lost_hosts(self) -> Mapping[str, Reason]:
        """Return the hosts to recover as dead, by the last round. It does no I/O."""
        return self._to_recover(self._current())

    def still_lost(self, host: str) -> bool:
        """Read the cloud afresh, and return whether the host is still lost."""
        before, fleet = self._current(), self._heartbeat_monitor.snapshot
        if not fleet or host not in self._to_recover(before):
            return False
        try:
            now = self._observe(before, self._lost_providers(), fleet, search=False)
        except (Refused, Unreachable) as error:
            events.LOG.warning("Cannot check the storage of host %s: %s", host, error)
            return False
        return host in self._to_recover(now)

    def _current(self) -> StorageSnapshot:
        """Return the last snapshot. After a gap, all evidence is gathered anew."""
        snapshot, expires = self._last
        return snapshot if clock.monotonic() < expires else StorageSnapshot()

    def _to_recover(self, snapshot: StorageSnapshot) -> dict[str, Reason]:
        verdicts = storage.decide(snapshot, self._settings)
        return {host: each.reason for host, each in verdicts.items() if each.recover}

    def _lost_providers(self) -> Mapping[str, str]:
        # Placement refuses a query for a trait that no host has created yet.
        used = self._placement.traits(marks.STORAGE_LOST, in_use=True)
        return self._placement.providers(marks.STORAGE_LOST) if used else {}

    def _observe(
        self,
        before: StorageSnapshot,
        providers: Mapping[str, str],
        fleet: FleetSnapshot,
        *,
        search: bool,
    ) -> StorageSnapshot:
        now, settings = clock.monotonic(), self._settings

        def is_down(provider: str) -> bool:
            """Return whether it is known to be fenced, and so keeps its last trait."""
            service = fleet.services.get(self._hosts.get(provider, ""))
            return bool(service and service.forced_down)

        up = sorted(each for each in providers if not is_down(each))
        for host, each in before.lost.items():
            if host in fleet.services and fleet.services[host].forced_down:
                self._before_fence[host] = each.report.examined
        lost: dict[str, LostHost] = {}
        unread = 0
        for provider in up[:_MAX_LOST]:
            host, report = self._read(provider)
            unread += provider not in self._hosts
            # A host is released a moment before it replaces its last report.
            old = self._before_fence.get(host) == report.examined
            if report.lost and host in fleet.hosts and not (old or is_down(provider)):
                counters = self._counters.get(host)
                lost[host] = storage.follow_host(
                    before.lost.get(host),
                    report,
                    counters.moved if counters else -math.inf,
                    now,
                )
        stores = {loss.name for each in lost.values() for loss in each.report.lost}
        snapshot = StorageSnapshot(now, lost, self._follow_witnesses(before, stores))
        if search and stores:
            snapshot = self._add_witnesses(snapshot, stores, providers)
        elif search:
            self._tried.clear()
        failing = storage.failing_stores(snapshot, settings)
        if len(up) > _MAX_LOST or unread > settings.max_lost:
            failing.add(ANY_STORE)
        failed_at = {**before.failed_at, **dict.fromkeys(failing, now)}
        return snapshot._replace(failed_at=failed_at if lost or failing else {})

    def _follow_witnesses(
        self, before: StorageSnapshot, stores: Collection[str]
    ) -> dict[str, Mapping[str, Proof]]:
        """Read the witnesses again. One that stops reporting loses its place."""
        oldest, found = clock.monotonic() - 2 * self._settings.proof_lifetime, {}
        for provider, proofs in before.proofs.items() if stores else ():
            if any(each.first_read > oldest for each in proofs.values()):
                found[provider] = self._proofs(provider, proofs, stores)
        return {provider: proofs for provider, proofs in found.items() if proofs}

    def _add_witnesses(
        self,
        snapshot: StorageSnapshot,
        stores: Collection[str],
        lost: Mapping[str, str],
    ) -> StorageSnapshot:
        """Look for more witnesses, first among the hosts with similar names."""
        settings, now, proofs = self._settings, snapshot.taken, dict(snapshot.proofs)
        snapshot = snapshot._replace(proofs=proofs)

        def enough() -> bool:
            fewest = min(len(storage.proofs_of(snapshot, each)) for each in stores)
            return fewest >= settings.max_lost + _SPARE_WITNESSES

        if enough():
            return snapshot
        names, again = (
            list(lost.values())[:_MAX_LOST],
            now - settings.storage_timeout / 3,
        )
        candidates = sorted(
            (
                self._tried.get(provider, -math.inf),
                -max(_common_start(name, each) for each in names),
                provider,
            )
            for provider, name in self._placement.providers(
                f"!{marks.STORAGE_LOST}"
            ).items()
            if provider not in proofs and self._tried.get(provider, -math.inf) < again
        )
        for *_, provider in candidates[:_MAX_CANDIDATES]:
            self._tried[provider] = now
            if found := self._proofs(provider, {}, stores):
                proofs[provider] = found
                if enough():
                    break
        return snapshot

    def _proofs(
        self, provider: str, before: Mapping[str, Proof], stores: Collection[str]
    ) -> Mapping[str, Proof]:
        began = clock.monotonic()
        host, report = self._read(provider)
        if report.lost or not report.reached or self._heartbeat_monitor.late(host):
            return {}
        return {
            store: storage.follow_proof(before.get(store), value, began)
            for store, value in report.reached.items()
            if store in stores
        }

    def _read(self, provider: str) -> _Reading:
        # It may be no host, or its cell may be down. That must not stop the others.
        with contextlib.suppress(Refused):
            view = self._compute.call("GET", f"/os-hypervisors/{provider}")[
                "hypervisor"
            ]
            host = self._hosts[provider] = view["service"]["host"]
            summary = host_summary.read(view["cpu_info"])
            if summary and not (summary.status.dry_run or summary.stopped):
                return _Reading(host, summary.storage)
        return _Reading("", StorageReport())

    def _sample_counters(self, snapshot: StorageSnapshot) -> None:
        failing = snapshot.taken in snapshot.failed_at.values()
        self._counters = {
            host: self._counters.get(host) or _DiskCounters(self._compute, host)
            for host, each in snapshot.lost.items()
            if each.report.guests is GuestVerdict.STUCK and not failing
        }
        for each in self._counters.values():
            each.sample_if_due(self._settings.storage_timeout / 9)

    def _alert(self, snapshot: StorageSnapshot) -> None:
        executor = self._executor
        failing = {
            s for s, when in snapshot.failed_at.items() if when == snapshot.taken
        }
        for store in sorted(failing - self._alerted_stores):
            which = "their storage" if store == ANY_STORE else store
            text = f"does not fence the many hosts that have lost {which}"
            executor.report(Kind.STORAGE_LOST, text, reason="many_lost_store")
        for store in sorted(self._alerted_stores - failing):
            text = f"sees that the outage of store {store} has ended for most hosts"
            executor.report(Kind.RECOVERED, text, reason="many_lost_store")
        self._alerted_stores = failing

        for host in sorted(self._alerted_hosts - snapshot.lost.keys()):
            self._alerted_hosts.remove(host)
            executor.clear_alerts(_topic(host))
        verdicts = storage.decide(snapshot, self._settings)
        for host, each in snapshot.lost.items():
            stores = [loss.name for loss in each.report.lost]
            if failing.intersection([ANY_STORE, *stores]):
                continue
            self._alerted_hosts.add(host)
            text = f"sees that host {host} has lost {', '.join(stores)}"
            code = "store_lost"
            if (verdict := verdicts.get(host)) and not verdict.recover:
                text += f", and does not fence it, because {verdict.reason}"
                code = verdict.reason.code
            executor.report_once(
                Kind.STORAGE_LOST, text, None, host, _topic(host), reason=code
            )


class _DiskCounters:
    """Reads the counters of some of a host's root disks, in a thread that may hang.

    Any host can write another host's report. But Nova gets a server's diagnostics from
    the server's own host, so counters that move refute a forged report.
    """

    def __init__(self, compute: ComputeApi, host: str) -> None:
        self._compute, self._host = compute, host
        #: When a counter was last seen to have moved.
        self.moved = -math.inf
        self._counts: dict[str, int] = {}
        self._ended = -math.inf

    def sample_if_due(self, interval: float) -> None:
        if clock.monotonic() - self._ended >= interval:
            self._ended, name = math.inf, f"uniserver-diagnostics-{self._host}"
            threading.Thread(target=self._sample, name=name, daemon=True).start()

    def _sample(self) -> None:
        try:
            servers = self._compute.servers_on(self._host)
            running = sorted(each.id for each in servers if each.running)
            for server in running[:_SAMPLED_SERVERS]:
                count = self._count(server)
                if self._counts.get(server, count) != count:
                    self.moved = clock.monotonic()
                self._counts[server] = count
        except (Refused, Unreachable) as error:
            # A QEMU that is stuck may not answer.
            events.LOG.debug("No diagnostics from host %s: %s", self._host, error)
        finally:
            self._ended = clock.monotonic()

    def _count(self, server: str) -> int:
        view = self._compute.call("GET", f"/servers/{server}/diagnostics")
        root, keys = (
            view.get("disk_details", [])[:1],
            ("read_requests", "write_requests"),
        )
        return sum(disk.get(key) or 0 for disk in root for key in keys)


def _common_start(first: str, second: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _topic(host: str) -> str:
    return f"storage of {host}"
