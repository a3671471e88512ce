"""Keeps the rounds of evacuations short and in order while a whole zone is dead.

A zone can have hundreds of hosts, of which a round can read and probe only a few.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Collection, Mapping, Sequence

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import MarkStore, RecoveryRecord
from nova_uniserver.policy.recovery import evacuation, zones
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.fencing.verification import PENDING, PowerVerifier
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader
from nova_uniserver.status.zones import members

# The hosts without a running evacuation that one round reads again.
_REREAD = 8
# Seconds between two checks of the running probes.
_PAUSE = 0.05

_Dead = Mapping[str, RecoveryRecord]


@dataclasses.dataclass
class LostZones:
    evacuees: EvacueeReader
    mark_store: MarkStore
    heartbeat_monitor: HeartbeatMonitor
    executor: Executor

    def __post_init__(self) -> None:
        #: The hosts with their records, from the one that was read longest ago.
        self._read: dict[str, RecoveryRecord] = {}
        #: By zone, since when it has had a host in service. None is the default zone.
        self._back: dict[str | None, float] = {}
        self._checked = -math.inf

    def unchanged(self, dead: _Dead) -> set[str]:
        """Return the hosts whose last reading will do for this round.

        That is safe, since each server is read again just before its evacuation.
        """
        self._read = {h: r for h, r in self._read.items() if dead.get(h) == r}
        idle = [h for h in self._read if not any(map(_busy, self.evacuees.last(h)))]
        return set(idle[_REREAD:])

    def read(self, host: str, record: RecoveryRecord) -> list[Evacuee]:
        """Return the servers of any fenced host, and note that they have been read."""
        self._read.pop(host, None)
        found = self.evacuees.of(host, record)
        if record.zone:
            self._read[host] = record
        return found

    def end_losses(self, dead: _Dead) -> None:
        """Let the servers of a host that has not returned with its zone move in it.

        They first wait for their host, or all would crowd onto the first that is back.
        """
        lost, now = {h: r for h, r in dead.items() if r.zone}, clock.monotonic()
        monitor = self.heartbeat_monitor
        if not lost:
            self._back.clear()
        due = now - self._checked >= zones.RETURN_TIME / 15
        if not (lost and due and (snapshot := monitor.snapshot)):
            return
        self._checked, zone_of = now, members(self.evacuees.compute).get
        back = {
            zone_of(name)
            for name, host in snapshot.hosts.items()
            if host.expected_up and monitor.beating(name)
        }
        self._back = {z: self._back.get(z, now) for z in back & {*map(zone_of, lost)}}
        for host, record in lost.items():
            if now - self._back.get(zone_of(host), now) >= zones.RETURN_TIME:
                change = RecoveryRecord, host, dataclasses.replace(record, zone=None)
                self.executor.run(
                    functools.partial(self.mark_store.write, change),
                    Kind.RECOVERED,
                    "let",
                    f"the servers of host {host} move within its zone, because the "
                    "zone is back and the host is not",
                    host=host,
                    reason="zone_back",
                )


@dataclasses.dataclass
class ZoneProbes:
    """Probes the hosts of the servers that are next, and awaits all answers.

    Otherwise the order of the answers would replace the order of priority.
    """

    power_verifier: PowerVerifier

    def __post_init__(self) -> None:
        #: The hosts that may be on. They must not keep the places of the others.
        self._doubted: Collection[str] = ()

    def next_in_line(self, ready: Sequence[Evacuee], dead: _Dead) -> list[Evacuee]:
        """Return these servers without those of lost zones whose turn is far off."""
        lost = [each for each in ready if dead[each.case.host].zone]
        lost.sort(key=lambda each: (-each.case.rank.priority, each.server.id))
        doubted = [each for each in lost if each.case.host in self._doubted]
        first = [e for e in lost if e.case.host not in self._doubted][: zones.AT_ONCE]
        verify = functools.partial(self.power_verifier.unconfirmed_hosts, dead=dead)
        doubts = verify(each.case.host for each in (*first, *doubted))
        deadline = clock.monotonic() + 2 * self.power_verifier.settings.probe_timeout
        waiting = {each.case.host for each in first}
        while waiting := {h for h in waiting if doubts.get(h) == PENDING}:
            if clock.monotonic() > deadline:
                break
            time.sleep(_PAUSE)
            doubts = {h: d for h, d in doubts.items() if h not in waiting}
            doubts |= verify(waiting)
        self._doubted = doubts.keys()
        return [*(e for e in ready if not dead[e.case.host].zone), *first, *doubted]


def _busy(each: Evacuee) -> bool:
    """Return whether the server is being evacuated, or has just been tried."""
    rebuilding = (each.case.task or "").startswith("rebuild")
    moving = rebuilding or evacuation.destinations(each.case)
    return bool(moving or each.unreadable or not each.server.updated)
