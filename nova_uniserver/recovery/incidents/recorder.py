"""Brings the records of incidents up to date, in a loop that nothing waits for."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.incidents import IncidentStore, metadata
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.conf.auth import Access
from nova_uniserver.conf.fencing import FencingSettings
from nova_uniserver.exception import Deposed, Refused, Unreachable
from nova_uniserver.policy import incidents as policy
from nova_uniserver.policy.incidents import Incident
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot, HeartbeatMonitor
from nova_uniserver.recovery.incidents.hosts import HostObserver
from nova_uniserver.recovery.incidents.servers import ServerReading
from nova_uniserver.reporting.executor import Executor

# In intervals: the longest pause between two readings of an incident's servers.
_LONGEST_PAUSE = 4


class _Schedule(NamedTuple):
    """When an incident's servers are read next."""

    due: float = -math.inf
    pause: float = 0.0
    #: The number of the incident's events at the last reading.
    events: int = 0
    #: Since when evacuations have kept single servers from being read.
    deferred: float = math.inf


class IncidentRecorder:
    def __init__(
        self,
        access: Access,
        heartbeat_monitor: HeartbeatMonitor,
        executor: Executor,
        is_active: Callable[[], bool],
        fencing: FencingSettings,
        interval: float,
    ) -> None:
        # A client of its own shares no cache with the loops that act.
        self._compute = compute = ComputeApi(access)
        self._store = IncidentStore(compute)
        silence = fencing.guards.silence
        self._hosts = HostObserver(compute, PlacementApi(access), interval, silence)
        self._monitor, self._executor = heartbeat_monitor, executor
        self._is_active, self._interval = is_active, interval
        self._pause = min(fencing.watch_interval, interval)
        #: By ID, oldest first. They are valid only while this service stays active.
        self._incidents: dict[str, Incident] = {}
        self._loaded = False
        self._schedules: dict[str, _Schedule] = {}
        #: By the part of the work, its last attempt's error.
        self._errors: dict[str, Exception] = {}

    def run(self) -> float:
        """Observe and store once. Return the seconds until the next round."""
        try:
            if not self._is_active():
                self._loaded = False
            elif snapshot := self._monitor.snapshot:
                self._record(snapshot)
        except Deposed:
            self._loaded = False
        return self._pause

    def _record(self, snapshot: FleetSnapshot) -> None:
        if not self._loaded:
            self._incidents = {each.id: each for each in self._store.read()}
            self._schedules, self._errors, self._loaded = {}, {}, True
        if self._hosts.traits_are_due:
            with self._isolating("traits"):
                self._hosts.read_traits()
        self._follow_hosts(snapshot)
        # A host's steps are stored first, since nothing else remembers them.
        self._save()
        due = (each for each in self._incidents.values() if self._is_due(each))
        # One in a round, so that a lost zone neither floods the API nor hides a fence.
        if incident := min(due, key=lambda e: self._schedule(e).due, default=None):
            with self._isolating(incident.id):
                self._follow_servers(incident)
            self._save()
        if self._errors:
            raise next(iter(self._errors.values())).with_traceback(None)

    def _follow_hosts(self, snapshot: FleetSnapshot) -> None:
        latest = {each.host: each for each in self._incidents.values()}
        failing = {host for host, each in latest.items() if not each.end}
        hosts = dict.fromkeys((*failing, *self._hosts.in_trouble(snapshot)))
        self._hosts.keep_only(hosts)
        for host in hosts:
            fenced = host in snapshot.marks.records
            if host in failing or policy.may_open(len(failing), fenced=fenced):
                facts, now = self._hosts.facts(host, snapshot), round(clock.now(), 1)
                for each in policy.follow_host(latest.get(host), facts, now):
                    self._incidents[each.id] = each
                    if not each.end:
                        failing.add(host)

    def _schedule(self, incident: Incident) -> _Schedule:
        return self._schedules.get(incident.id, _Schedule())

    def _is_due(self, incident: Incident) -> bool:
        schedule = self._schedule(incident)
        news = len(incident.events) != schedule.events
        return not incident.closed and (news or clock.monotonic() >= schedule.due)

    def _follow_servers(self, incident: Incident) -> None:
        last, now = self._schedule(incident), clock.monotonic()
        longest, events = _LONGEST_PAUSE * self._interval, len(incident.events)
        soon = _Schedule(now + self._interval, self._interval, events)
        self._schedules[incident.id] = soon
        reading = ServerReading(self._compute, incident, clock.now())
        # While evacuations run, they get the API's time.
        deferred = min(last.deferred, now)
        thorough = not reading.evacuating or now - deferred >= longest
        room = policy.room_for_servers(self._incidents.values())
        self._incidents[incident.id] = new = reading.incident(room, thorough=thorough)
        if not thorough:
            self._schedules[incident.id] = soon._replace(deferred=deferred)
        elif new == incident and events == last.events and not reading.moving:
            pause = min(2 * last.pause, longest)
            self._schedules[incident.id] = _Schedule(now + pause, pause, events)

    def _save(self) -> None:
        sizes = {name: len(metadata(each)) for name, each in self._incidents.items()}
        for name in list(policy.surplus(self._incidents.values(), sizes)):
            del self._incidents[name]
            self._schedules.pop(name, None)
            self._errors.pop(name, None)
        self._store.save(self._incidents.values(), self._executor.write)

    @contextlib.contextmanager
    def _isolating(self, work: str) -> Iterator[None]:
        """Go on with the other work after an error, which the round raises later."""
        try:
            yield
        except (Refused, Unreachable) as error:
            self._errors[work] = error
        else:
            self._errors.pop(work, None)
