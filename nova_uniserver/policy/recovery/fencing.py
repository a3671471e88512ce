"""Decides whether a failed host is fenced, that is, switched off and forced down.

A host must pass four steps. Each uses facts that cost more to get than the last's.

1. plan_fences, after each poll: do heartbeats, marks and guards let a fence begin?
2. choose_method: is the power cut, or only read because the host announced its stop?
3. plan_after_probe: does the host show a sign of life, and is any device trusted?
4. recheck, just before each switch and write: has anything changed meanwhile?

A host fails in three ways: it stays silent, evidence.py finds it certainly dead before
that, or storage.py finds that its guests are stuck. The last two bring their own
evidence, and skip steps 2 and 3.

In recovery/fencing/, watch.py acts on step 1, and fence.py on the rest.
An operator's order outweighs all guards but a pause and a hypervisor that answers.
Step 1 leaves a disabled host alone, unless died_while_disabled has held for it.
It leaves a host in maintenance alone, unless that is known to have servers.
"""

import enum
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import guards, zones
from nova_uniserver.policy.recovery.guards import (
    FleetCondition,
    GuardSettings,
    WatchedHost,
)
from nova_uniserver.policy.recovery.probes import Sign

_PAUSED = Reason("host_paused", "it is paused")
_UNSTABLE = Reason("fleet_unstable", "the list of heartbeats does not become stable")


class FenceStep(enum.Enum):
    SUSPECT = "report that the host is silent"
    EXPECT = "report that the host is silent in its maintenance"
    WAIT = "report that the fence must wait"
    REFUSE = "alert that the host is not fenced; a fence drops its order too"
    LEAVE_ALONE = "alert that the host is not fenced, if servers ran there"
    DROP_ORDER = "remove the operator's order"
    CANCEL = "remove the marks of a fence that has not confirmed the host off"
    BEGIN = "go on with step 2, in a thread for this host"
    READ_POWER = "switch nothing, and go on only if the power reads off"
    FORCE_DOWN = "switch nothing, and force the host down"
    CUT_POWER = "switch the host off, confirm it, and force the host down"
    AWAIT_CRASH_KERNEL = "force the host down if its crash kernel calls"


class FenceAction(NamedTuple):
    step: FenceStep
    reason: Reason


class Shutdown(enum.Enum):
    """How a silent host has gone down."""

    ANNOUNCED = enum.auto()
    UNANNOUNCED = enum.auto()
    #: It runs stock Nova, an older release or a dry run, or Nova cannot show its node.
    UNKNOWN = enum.auto()


class FenceCase(NamedTuple):
    """What one poll shows of one host."""

    host: WatchedHost
    #: This service has seen a heartbeat of it, and has found it silent before.
    seen_alive: bool = True
    suspected: bool = False
    #: Seconds from the end of its last fence to the poll. Negative while one runs.
    since_try: float = math.inf
    #: An order is stored, and no fence has tried it yet.
    has_order: bool = False
    new_order: bool = False
    #: In that order the operator vouches that the host is off.
    vouched_off: bool = False
    #: Set if the operator vouches for its whole zone.
    zone: zones.ZoneLoss | None = None
    #: An order is stored, but a heartbeat or an edit of the service has followed it.
    void_order: bool = False
    #: The host has our mark of a recovery, in any stage.
    marked: bool = False
    #: By that mark a fence has begun, and has not confirmed the host off.
    fence_unfinished: bool = False
    #: By that mark the host has not come back, and an operator ordered its recovery.
    recovering: bool = False
    marked_ordered: bool = False
    #: Why it is certainly dead, though it is not silent yet.
    dead: Reason | None = None
    #: Why it is recovered as dead, though it has a heartbeat.
    storage_lost: Reason | None = None

    @property
    def ordered(self) -> bool:
        return self.has_order or (self.recovering and self.marked_ordered)


class FenceSnapshot(NamedTuple):
    cases: Sequence[FenceCase]
    fleet: FleetCondition
    #: The failure domain of each fence that runs, or was marked within the window.
    recent: Collection[str]
    #: The seconds that the poll took, if it was slow.
    lag: float = 0.0


class FenceLevels(NamedTuple):
    """Which fence devices a host has."""

    configured: bool = False
    trusted: bool = False
    hear_crash_kernel: bool = False


def died_while_disabled(shutdown: Shutdown, servers_ran: bool) -> bool:
    """Before step 1: return whether a disabled host has died, and may be fenced."""
    return shutdown is Shutdown.UNANNOUNCED and servers_ran


def plan_fences(
    snapshot: FenceSnapshot, settings: GuardSettings, retry_interval: float
) -> dict[str, list[FenceAction]]:
    """Step 1: return each host's actions. Only BEGIN leads on to a fence."""
    plan, running = {}, sum(case.since_try <= 0 for case in snapshot.cases)
    for case in snapshot.cases:
        host = case.host
        actions = plan[host.name] = [*_plan(case, snapshot, settings, retry_interval)]
        if not actions or actions[-1].step is not FenceStep.BEGIN:
            continue
        if case.zone:
            # Hundreds at once would stall the API. They count against no limit.
            running += 1
            if running > zones.AT_ONCE:
                actions.pop()
        elif not case.marked:
            recent = [*snapshot.recent, host.failure_domain]
            snapshot = snapshot._replace(recent=recent)
    return plan


def _plan(
    case: FenceCase, snapshot: FenceSnapshot, settings: GuardSettings, retry: float
) -> Iterable[FenceAction]:
    host = case.host
    if case.since_try <= 0:
        # Its fence may have changed the marks since the poll.
        return
    if case.void_order:
        reason = Reason("order_void", "its service has changed since")
        yield FenceAction(FenceStep.DROP_ORDER, reason)
    if host.quiet < settings.silence:
        if failure := case.dead or case.storage_lost:
            if not host.down and case.since_try > retry:
                # A disabled host whose guests are stuck was not stopped on purpose.
                case = case._replace(host=host._replace(disabled=False))
                yield from _apply_guards(case, snapshot, settings, failure)
        elif case.fence_unfinished and case.seen_alive and not host.overdue:
            reason = Reason("heartbeat_back", "its heartbeat is back")
            yield FenceAction(FenceStep.CANCEL, reason)
    elif host.down and not case.has_order:
        reason = Reason("forced_down_by_other", "somebody else has forced it down")
        if case.fence_unfinished:
            yield FenceAction(FenceStep.CANCEL, reason)
        elif not case.marked:
            reason = reason._replace(text=f"{reason}, or its mark has been deleted")
            yield FenceAction(FenceStep.LEAVE_ALONE, reason)
    elif host.presumed_empty and not (case.ordered or case.recovering):
        if not host.unchecked:
            reason = Reason("host_empty", "it is in maintenance, and is empty")
            yield FenceAction(FenceStep.EXPECT, reason)
    else:
        silent = Reason("silent", f"it has sent no heartbeat for {host.quiet:.0f} s")
        if not case.suspected:
            yield FenceAction(FenceStep.SUSPECT, silent)
        if case.new_order or case.since_try > retry:
            yield from _apply_guards(case, snapshot, settings, silent)


def _apply_guards(
    case: FenceCase, snapshot: FenceSnapshot, settings: GuardSettings, failure: Reason
) -> list[FenceAction]:
    """Return BEGIN, or what the first guard that applies has to report."""
    host, limit = case.host, settings.max_fences_per_hour
    if host.disabled and not case.ordered:
        text = "an operator has disabled it"
        return _only(FenceStep.LEAVE_ALONE, Reason("host_disabled", text))
    if host.paused:
        return _only(FenceStep.LEAVE_ALONE, _PAUSED)
    if case.ordered:
        return _only(FenceStep.BEGIN, Reason("ordered", "an operator has ordered it"))
    # After a slow poll, hosts that stopped with this one may not be late yet.
    if settings.silence <= host.quiet < settings.silence + snapshot.lag:
        return []
    if snapshot.fleet.trouble:
        # One alert is raised for the whole fleet.
        return []
    if snapshot.fleet.unstable:
        if host.quiet > 2 * (settings.silence + settings.settle_time):
            # That is longer than one outage explains.
            return _only(FenceStep.LEAVE_ALONE, _UNSTABLE)
        text = "settle_time has not passed since an outage, or its own start"
        return _only(FenceStep.WAIT, Reason("settle_time", text))
    # A recovery that is under way has been counted already.
    if not case.recovering and guards.over_limit(host, snapshot.recent, limit):
        text = f"max_fences_per_hour ({limit}) is reached"
        return _only(FenceStep.REFUSE, Reason("fence_limit", text))
    return _only(FenceStep.BEGIN, failure)


def choose_method(
    case: FenceCase, shutdown: Shutdown, grace: float, *, disabled: bool
) -> FenceAction | None:
    """Step 2: return how the host is shown to be off, or None to leave it alone."""
    if case.vouched_off:
        reason = Reason("operator_confirmed", "an operator confirms that it is off")
        return FenceAction(FenceStep.FORCE_DOWN, reason)
    if shutdown is Shutdown.ANNOUNCED and not case.ordered:
        if disabled:
            return None
        if case.host.quiet < grace:
            # It may be updating its firmware.
            reason = Reason("stopped_cleanly", "it was stopped cleanly")
            return FenceAction(FenceStep.READ_POWER, reason)
    return FenceAction(FenceStep.CUT_POWER, Reason("silent", "it is silent"))


def plan_after_probe(
    case: FenceCase, method: FenceAction, sign: Sign | None, levels: FenceLevels
) -> list[FenceAction]:
    """Step 3: return the actions, given the probe's sign of life, if it found one."""
    if sign is Sign.SECOND_UNREACHABLE and case.ordered:
        sign = None
    if method.step is not FenceStep.CUT_POWER:
        # Nothing is switched, so any sign of life refutes the word or the reading.
        if sign:
            return _only(FenceStep.REFUSE, sign.value)
        return _only(FenceStep.FORCE_DOWN, method.reason)
    if sign is Sign.HYPERVISOR or (sign and not case.ordered):
        actions = _only(FenceStep.REFUSE, sign.value)
        # A crash kernel refuses connections too, and may be waiting to be heard.
        if sign is Sign.KERNEL and levels.hear_crash_kernel:
            actions += _only(FenceStep.AWAIT_CRASH_KERNEL, sign.value)
        return actions
    return [method] if levels.trusted else _lacks_device(case, levels)


def plan_without_probe(case: FenceCase, levels: FenceLevels) -> list[FenceAction]:
    """Return the actions for a host that is certainly dead, or has lost its storage."""
    failure = case.dead or case.storage_lost
    if failure and levels.trusted:
        return _only(FenceStep.CUT_POWER, failure)
    return _lacks_device(case, levels)


def _lacks_device(case: FenceCase, levels: FenceLevels) -> list[FenceAction]:
    lack = Reason("no_fence_device", "it has no fence device")
    if levels.configured:
        lack = Reason("device_not_trusted", f"{lack} that has been seen to work")
    remedy = f"nova-uniserver host recover {case.host.name} --confirm-off"
    text = f"{lack}; once you know that it is off, run: {remedy}"
    return _only(FenceStep.REFUSE, lack._replace(text=text))


def recheck(
    case: FenceCase,
    fleet: FleetCondition | None,
    *,
    changed: bool,
    paused: bool,
    in_maintenance: bool = False,
) -> Reason | None:
    """Step 4: return why the fence is called off, since probes and devices take long.

    Changed tells whether the service has had a heartbeat or an edit since step 1, or
    whether lost storage is back. The fleet is None if the heartbeats cannot be read.
    """
    if changed:
        return Reason("service_changed", "its service has changed")
    if paused:
        return _PAUSED
    if in_maintenance and not (case.host.in_maintenance or case.ordered):
        return Reason("maintenance", "its maintenance has begun, and it may be empty")
    return None if case.ordered or (fleet and not fleet.unstable) else _UNSTABLE


def _only(step: FenceStep, reason: Reason) -> list[FenceAction]:
    return [FenceAction(step, reason)]
