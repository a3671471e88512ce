"""The state of the whole fleet in a few lines. It makes no call for a single server."""

import dataclasses
import enum
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver import conf
from nova_uniserver.cloud.marks import published_settings
from nova_uniserver.cloud.marks.aggregate import Marks, RecoveryStage
from nova_uniserver.cloud.marks.parking import OWNER
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import drain
from nova_uniserver.status import pauses, settings_in_force
from nova_uniserver.status.capacity import TIME_LIMIT, CapacityReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.pauses import Pause

#: Seconds after which the recovery service renews its report.
REPORT_INTERVAL = 15.0
#: A report that is older than this, or as far in the future, proves nothing.
REPORT_LIFETIME = 3 * REPORT_INTERVAL
#: Without these loops no dead host is recovered.
VITAL_LOOPS = {"watch", "moves", "evacuate"}


class RecoveryState(enum.StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    #: It reports, but does not do all of its work.
    IMPAIRED = "impaired"
    SILENT = "silent"
    #: It is of a release that does not report.
    UNKNOWN = "unknown"


class RecoveryStatus(NamedTuple):
    state: RecoveryState
    text: str
    #: Where and when the last report was written.
    host: str | None = None
    reported: float | None = None
    #: Whether it is known that no dead host would be recovered.
    stopped: bool = False

    @property
    def works(self) -> bool:
        return self.state in (RecoveryState.ACTIVE, RecoveryState.PAUSED)


class HostTrouble(enum.StrEnum):
    """In the order in which they are shown. trouble_of() gives a host only one."""

    #: It is down with servers that are meant to run, and is not known to be off.
    UNFENCED = "unfenced"
    FENCED = "fenced"
    RETURNING = "returning"
    STORAGE_LOST = "storage_lost"
    UNAVAILABLE = "unavailable"
    UNRELIABLE = "unreliable"
    DRILL = "drill"
    #: It is down without such servers, and is neither disabled, parked nor in
    #: maintenance. Or it has failed to shut down or to wake.
    DOWN = "down"
    BLIND = "blind"


@dataclasses.dataclass(frozen=True)
class FleetSummary:
    recovery: RecoveryStatus
    hosts: int
    trouble: Mapping[HostTrouble, Sequence[str]]
    #: They are meant to run, and are still on a host that is down.
    servers_down: int
    #: They still have to leave a failing host.
    servers_to_drain: int
    #: None unless the recovery service reports it.
    servers_evicted: int | None
    pauses: Sequence[Pause]
    #: By host, the reason for its maintenance.
    maintenance: Mapping[str, str]
    #: By host, why servers would stay down if it died now. None if not checked.
    unrecoverable: Mapping[str, Reason] | None = None
    #: What that check has left out, or assumes.
    unchecked: Sequence[str] = ()
    #: By host that is parked or on its way, its stage.
    parked: Mapping[str, str] = dataclasses.field(default_factory=dict)


def read(
    overview: FleetOverview, *, plans: bool = True, time_limit: float = TIME_LIMIT
) -> FleetSummary:
    """Return the summary. Without plans, it reads only the hosts in trouble."""
    marks, hosts = overview.marks, overview.hosts
    capacity, recovery = CapacityReader(overview, time_limit), recovery_status(marks)
    # Only the servers of these hosts are counted.
    troubled = [
        each
        for each in overview.troubled
        if not each.alive or each.status.state is not State.RELIABLE
    ]
    names = [each.name for each in troubled]
    servers = capacity.planner.servers if plans else overview.servers_by_host(names)
    priorities, down, to_drain = conf.priority.settings(overview.options), {}, 0
    for host in troubled:
        if not host.alive:
            down[host.name] = sum(map(capacity.must_run, servers.get(host.name, ())))
        else:
            state = host.status.state
            ranks = (each.rank(priorities) for each in servers.get(host.name, ()))
            to_drain += sum(drain.must_leave(r, state) and not r.exempt for r in ranks)
    report = marks.report if _is_fresh(marks) else None
    found = FleetSummary(
        recovery,
        len(hosts),
        _troubles(overview, {name for name, count in down.items() if count}),
        sum(down.values()),
        to_drain,
        report.evicted if report else None,
        pauses.in_force(marks),
        _maintenance(marks),
        parked={name: h.parking.label for name, h in hosts.items() if h.parking},
    )
    if not plans:
        return found
    stopped = Reason("recovery_stopped", "the recovery service would not act")
    try:
        hosts_lost, notes = capacity.unrecoverable(
            stopped if recovery.stopped else None
        )
    except (Refused, Unreachable) as error:
        # The rest is most needed when placement is down.
        return dataclasses.replace(found, unchecked=[str(error)])
    return dataclasses.replace(found, unrecoverable=hosts_lost, unchecked=notes)


def of_marks(marks: Marks, error: Exception) -> FleetSummary:
    """Return the summary without any host or server, if Nova cannot list those."""
    return FleetSummary(
        recovery_status(marks),
        hosts=0,
        trouble={},
        servers_down=0,
        servers_to_drain=0,
        servers_evicted=None,
        pauses=pauses.in_force(marks),
        maintenance=_maintenance(marks),
        unchecked=[str(error)],
    )


def recovery_status(marks: Marks) -> RecoveryStatus:
    """Return what the recovery service's last report proves."""
    report = marks.report
    if not (report and _is_fresh(marks)):
        return _without_fresh_report(marks)
    age = max(0.0, marks.read_at - report.time)
    state, text = RecoveryState.ACTIVE, f"reported from {report.host} {age:.0f} s ago"
    faults = [f"it fences no host, as {report.trouble}"] if report.trouble else []
    if report.stalled:
        faults.append(f"these loops fail or hang: {', '.join(report.stalled)}")
    if faults:
        state, text = RecoveryState.IMPAIRED, "; ".join([*faults, text])
    elif marks.paused():
        state, text = (
            RecoveryState.PAUSED,
            f"it starts no fence, evacuation or drain; {text}",
        )
    stopped = bool(report.trouble or VITAL_LOOPS.intersection(report.stalled))
    return RecoveryStatus(state, text, report.host, report.time, stopped)


def _troubles(
    overview: FleetOverview, occupied: Collection[str]
) -> dict[HostTrouble, list[str]]:
    """Return the hosts by their trouble, given those that are down with servers."""
    found: dict[HostTrouble, list[str]] = {each: [] for each in HostTrouble}
    for name, host in overview.hosts.items():
        planned = name in overview.marks.maintenance
        if trouble := trouble_of(host, occupied=name in occupied, planned=planned):
            found[trouble].append(name)
    return {trouble: names for trouble, names in found.items() if names}


def trouble_of(
    host: HostOverview, *, occupied: bool, planned: bool
) -> HostTrouble | None:
    """Return a host's trouble, given whether it has servers and is in maintenance."""
    if host.fenced:
        return HostTrouble.FENCED
    returning = host.recovery and host.recovery.stage == RecoveryStage.RETURNING
    # Nova shows a host that is forced down as down. Any other may have died again.
    if returning and (host.service.up or host.service.forced_down):
        return HostTrouble.RETURNING
    if not host.alive:
        if occupied:
            return HostTrouble.UNFENCED
        if host.parking and host.parking.overdue and host.held_by_parking:
            return HostTrouble.DOWN
        expected = planned or host.service.disabled_by_operator
        return None if expected else HostTrouble.DOWN
    if host.storage_lost:
        return HostTrouble.STORAGE_LOST
    if host.summary and host.status.state is not State.RELIABLE:
        drill = host.summary.drill_ends
        return HostTrouble.DRILL if drill else HostTrouble(host.status.state.value)
    return HostTrouble.BLIND if host.status.blind else None


def _maintenance(marks: Marks) -> dict[str, str]:
    found = sorted(marks.maintenance.items())
    return {host: each.reason for host, each in found if each.roll != OWNER}


def _is_fresh(marks: Marks) -> bool:
    report = marks.report
    return report is not None and abs(marks.read_at - report.time) < REPORT_LIFETIME


def _without_fresh_report(marks: Marks) -> RecoveryStatus:
    report = marks.report
    for each in settings_in_force.running(marks, published_settings.RECOVERY):
        if not report or each.time > report.time + REPORT_LIFETIME:
            text = f"one on {each.host} has published its options, but does not report"
            return RecoveryStatus(RecoveryState.UNKNOWN, text, each.host)
    if not report:
        text = "none has ever reported; one in a dry run does not"
        return RecoveryStatus(RecoveryState.SILENT, text, stopped=True)
    age = marks.read_at - report.time
    when = f"{age:.0f} s ago" if age > 0 else "in the future; check the clocks"
    text = f"its last report, from {report.host}, was {when}"
    return RecoveryStatus(RecoveryState.SILENT, text, report.host, report.time, True)
