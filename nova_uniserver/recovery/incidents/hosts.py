"""Reads the steps of each host's failure from the heartbeats, marks and summaries.

While all hosts are healthy, that takes one small query to placement in each interval.
"""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.cloud import marks, times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.marks.aggregate import RecoveryRecord, RecoveryStage
from nova_uniserver.cloud.marks.host_summary import GuestList, HostSummary
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.service import Service
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.health.storage import GuestVerdict
from nova_uniserver.policy.incidents import (
    MAX_UNFENCED,
    Event,
    HostFacts,
    Precision,
    Step,
)
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot
from nova_uniserver.recovery.detection.list_requests import ListRequests

_STEPS = {State.UNRELIABLE: Step.UNRELIABLE, State.UNAVAILABLE: Step.UNAVAILABLE}
_TRAITS = frozenset(
    {*(marks.STATE_TRAITS[each] for each in _STEPS), marks.STORAGE_LOST}
)
# In intervals: how long a summary is kept, and how long a removed host must be missing.
_KEEP, _MISSING = 6, 20
# In intervals: how long the first report of a host that is back is awaited.
_REPORT = 60
# The most of the time for which the queries for traits may keep an API worker busy.
_BUSY_SHARE = 0.05


class _Reading(NamedTuple):
    #: The host's traits and whether it was alive. A change outdates the reading.
    signs: tuple[frozenset[str], bool]
    expires: float
    summary: HostSummary | None = None
    #: False if Nova has not shown the host's node.
    known: bool = False
    #: The host's list of guests, which its reports renew on request.
    guests: GuestList | None = None
    node: str = ""


class HostObserver:
    def __init__(
        self,
        compute: ComputeApi,
        placement: PlacementApi,
        interval: float,
        silence: float,
    ) -> None:
        self._compute, self._placement = compute, placement
        self._interval, self._silence = interval, silence
        #: By host, those of _TRAITS that it has.
        self._traits: dict[str, frozenset[str]] = {}
        self._traits_due = -math.inf
        self._hosts: dict[str, str | None] = {}
        self._readings: dict[str, _Reading] = {}
        self._missing_since: dict[str, float] = {}
        self._alive_since: dict[str, float] = {}
        #: By host, its list of guests when it was last seen not to be alive.
        self._old_guests: dict[str, GuestList | None] = {}
        self._requests = ListRequests(compute)

    @property
    def traits_are_due(self) -> bool:
        return clock.monotonic() >= self._traits_due

    def read_traits(self) -> None:
        """Find the hosts that publish trouble."""
        began = clock.monotonic()
        self._traits_due = began + self._interval
        found: dict[str, frozenset[str]] = {}
        # Placement refuses a query for a trait that no host has created yet.
        for trait in _TRAITS & self._placement.traits(marks.PREFIX, in_use=True):
            for provider in sorted(self._placement.providers(trait))[:MAX_UNFENCED]:
                found[provider] = found.get(provider, frozenset()) | {trait}
        # On Ocata these queries list all hypervisors.
        paced = min((clock.monotonic() - began) / _BUSY_SHARE, _KEEP * self._interval)
        self._traits_due = began + max(self._interval, paced)
        self._hosts = {p: self._hosts.get(p) or self._compute.host_of(p) for p in found}
        self._traits = {host: found[p] for p, host in self._hosts.items() if host}

    def in_trouble(self, snapshot: FleetSnapshot) -> list[str]:
        """Return the hosts that may need an incident, those being recovered first."""
        silent = (name for name in snapshot.hosts if self._is_silent(name, snapshot))
        names = dict.fromkeys((*snapshot.marks.records, *silent, *self._traits))
        return [name for name in names if name in snapshot.hosts]

    def keep_only(self, hosts: Collection[str]) -> None:
        """Forget what has been read of all other hosts."""
        dates = self._missing_since, self._alive_since
        for known in (self._readings, self._old_guests, *dates):
            for host in known.keys() - hosts:
                del known[host]

    def facts(self, host: str, snapshot: FleetSnapshot) -> HostFacts:
        if host not in snapshot.hosts:
            return HostFacts(host, removed=self._is_removed(host))
        self._missing_since.pop(host, None)
        service, record = snapshot.services[host], snapshot.marks.records.get(host)
        # A mark can be that of an earlier host of the same name.
        record = record if record and record.service == service.id else None
        beating = snapshot.pulses[host].beating(snapshot.taken, self._silence)
        alive = beating and not (service.forced_down or record)
        reading = self._read(host, alive=alive)
        summary = reading.summary
        events = list(_published(summary, snapshot.time)) if summary else []
        if record:
            events += _recovery(record, service, snapshot.time)
        if record or self._has_fallen_silent(host, snapshot, reading):
            events += self._silence_of(host, snapshot, record)
        facts = HostFacts(host, events, known=reading.known)
        if reading.known and not (alive and host in self._old_guests):
            self._old_guests[host] = reading.guests
        if alive:
            since = self._alive_since.setdefault(host, round(snapshot.time, 1))
            reported = reading.guests != self._old_guests.get(host)
            overdue = snapshot.time - since > _REPORT * self._interval
            if reading.guests and not (reported or overdue):
                self._requests.send(reading.node)
            facts = facts._replace(
                alive=True, alive_since=since, has_reported=reported or overdue
            )
        else:
            self._alive_since.pop(host, None)
        if not summary:
            return facts
        return facts._replace(
            drill=bool(summary.drill_ends),
            part=summary.part,
            boot_id=summary.boot_id,
            since=summary.since,
            crash=summary.crash,
        )

    def _is_silent(self, host: str, snapshot: FleetSnapshot) -> bool:
        """Return whether it is silent, and neither an operator nor an outage is why."""
        watched = snapshot.hosts[host]
        return watched.quiet >= self._silence and not (
            snapshot.fleet.unstable
            or watched.down
            or watched.disabled
            or host in snapshot.marks.maintenance
        )

    def _has_fallen_silent(
        self, host: str, snapshot: FleetSnapshot, reading: _Reading
    ) -> bool:
        if not (reading.known and self._is_silent(host, snapshot)):
            return False
        if reading.summary and reading.summary.announces_stop:
            return not reading.summary.stopped
        return not snapshot.hosts[host].paused

    def _silence_of(
        self, host: str, snapshot: FleetSnapshot, record: RecoveryRecord | None
    ) -> Iterator[Event]:
        watched, service = snapshot.hosts[host], snapshot.services[host]
        until, seen = record.since if record else math.inf, math.inf
        if watched.sent_within < math.inf:
            seen = snapshot.time - watched.sent_within
        elif service.stamp and not service.forced_down:
            # This process has seen no heartbeat. Forcing a host down moves its stamp.
            seen = times.seconds(service.stamp)
        if seen < until:
            yield Event(Step.LAST_SEEN, round(seen, 1), Precision.OR_LATER)
        silent = snapshot.time - watched.quiet + self._silence
        if silent <= min(snapshot.time, until):
            yield Event(Step.SILENT, round(silent, 1))

    def _read(self, host: str, *, alive: bool) -> _Reading:
        traits, now = self._traits.get(host, frozenset()), clock.monotonic()
        last = self._readings.get(host)
        if last and last.signs == (traits, alive) and now < last.expires:
            return last
        reading = _Reading((traits, alive), now + self._interval)
        with contextlib.suppress(Refused, Unreachable):
            known = (p for p, name in self._hosts.items() if name == host)
            if provider := next(known, None) or self._compute.provider_of(host):
                view = self._compute.call("GET", f"/os-hypervisors/{provider}")
                cpu_info = view["hypervisor"]["cpu_info"]
                summary = host_summary.read(cpu_info)
                guests = host_summary.read_guests(cpu_info)
                reading = reading._replace(
                    summary=summary, known=True, guests=guests, node=provider
                )
                # A summary is written after the traits, and a lost store's changes.
                agrees = not summary or summary.traits & _TRAITS == traits
                if agrees and marks.STORAGE_LOST not in traits:
                    reading = reading._replace(expires=now + _KEEP * self._interval)
        self._readings[host] = reading
        return reading

    def _is_removed(self, host: str) -> bool:
        """Return whether it has been deleted. A cell that is down hides it too."""
        now = clock.monotonic()
        if now - self._missing_since.setdefault(host, now) < _MISSING * self._interval:
            return False
        self._missing_since[host] = now
        return self._compute.provider_of(host) is None


def _published(summary: HostSummary, now: float) -> Iterator[Event]:
    if step := _STEPS.get(summary.status.state):
        failing = (e for e in summary.parts if e.failing and e.since <= summary.since)
        if first := min(failing, key=lambda each: each.since, default=None):
            part = f"{first.component} {first.part}".strip()
            yield Event(Step.FIRST_ERROR, first.since, Precision.OR_EARLIER, part)
        yield Event(step, summary.since, detail=summary.reason)
    if lost := summary.storage.lost:
        names = ", ".join(each.name for each in lost)
        since = min(each.since for each in lost)
        yield Event(Step.STORAGE_LOST, since, Precision.OR_EARLIER, names)
        if summary.storage.guests is GuestVerdict.STUCK:
            yield Event(Step.GUESTS_STUCK, round(now, 1), Precision.OR_EARLIER)


def _recovery(record: RecoveryRecord, service: Service, now: float) -> Iterator[Event]:
    ordered = "an operator has ordered it" if record.ordered or record.zone else ""
    yield Event(Step.FENCE_BEGAN, record.since, detail=ordered)
    if record.stage == RecoveryStage.FENCING or not service.forced_down:
        return
    proof = "its fence device confirms that it is off"
    if record.blocked:
        proof = "it is blocklisted in Ceph"
    elif record.vouched:
        proof = "an operator or its crash kernel confirms that it has stopped"
    if record.forced and service.stamp:
        # Nova has dated the flag, however late this service sees it.
        now = max(record.since, min(now, times.seconds(service.stamp)))
    yield Event(Step.FENCED, round(now, 1), Precision.OR_EARLIER, proof)
