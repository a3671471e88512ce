"""Takes one host through its power cycle, once parking.py has decided on it.

    on -> emptying -> shutting down -> parked -> waking -> on

No step cuts the power. A host shuts itself down, and is parked once it reads off.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.reasons import Reason

_OFF = Reason("parking_off", "parking is turned off")
_ORDERED = Reason("wake_ordered", "an operator or a roll has asked for it")
_WANTED = Reason("request_refused", "it has room for a request that was refused")
_FAILED = Reason("parking_host_failed", "it has failed")


@dataclasses.dataclass(frozen=True)
class CycleSettings:
    enabled: bool
    off_timeout: float
    wake_timeout: float
    retry_interval: float
    wake_priority: int


class Holder(enum.Enum):
    """Who has put the host into maintenance."""

    NOBODY = enum.auto()
    PARKING = enum.auto()
    OPERATOR = enum.auto()


class Job(NamedTuple):
    """What this service has done for the host in its present stage."""

    begun: bool = False
    done: bool = False
    #: Why the host or its device has not done what was asked.
    error: str = ""


class HostCycle(NamedTuple):
    stage: ParkingStage
    #: Seconds since the stage began, and since the host last failed to wake.
    age: float = 0.0
    since_wake_failed: float = math.inf
    overdue: bool = False
    holder: Holder = Holder.PARKING
    paused: bool = False
    disabled: bool = False
    #: It is forced down, or is being fenced.
    failed: bool = False
    #: Its heartbeats have stopped.
    late: bool = False
    #: It has sent heartbeats since this service first saw the stage.
    beating: bool = False
    #: A server cannot leave it.
    stuck: bool = False
    #: This service has begun the stage, so no other can have acted in it.
    own_stage: bool = False
    #: The request to shut down, or to switch on.
    request: Job = Job()
    #: Its device has read off in this stage, and no server is on it.
    reads_off: bool = False
    #: The age of an order to wake it that is in force.
    order_age: float | None = None
    #: The priority of a refused request that it would take, and whether of a victim.
    wanted: int | None = None
    wanted_by_victim: bool = False


class CycleStep(enum.Enum):
    RETURN = "return the host to service"
    RETURN_FAILED = "return the host to service, with an alert"
    HOLD = "put the host into parking's maintenance again"
    ASK = "tell the host to shut down"
    READ_POWER = "read its device"
    PARK = "mark it as parked"
    ALERT = "alert that it is neither on nor off"
    WAKE = "mark it as waking"
    SWITCH_ON = "switch it on"
    GIVE_UP = "mark it as parked again, with an alert"
    LEAVE_OFF = "mark it as parked again"


class CycleAction(NamedTuple):
    step: CycleStep
    reason: Reason


def next_step(host: HostCycle, settings: CycleSettings) -> CycleAction | None:
    """Return what is due for a host, whatever the demand is."""
    if host.stage is ParkingStage.ON:
        orphaned = host.holder is Holder.PARKING and host.beating
        why = Reason("parking_mark_lost", "its mark of parking is lost")
        return CycleAction(CycleStep.RETURN, why) if orphaned else None
    if host.failed:
        return CycleAction(CycleStep.RETURN, _FAILED)
    if host.stage is ParkingStage.EMPTYING:
        reason = _why_call_off(host, settings)
        return CycleAction(CycleStep.RETURN, reason) if reason else None
    if host.holder is Holder.NOBODY and not (host.beating and host.stage.off):
        return CycleAction(CycleStep.HOLD, Reason("still_parked", "it is parked"))
    if host.stage is ParkingStage.SHUTTING_DOWN:
        return _while_shutting_down(host, settings)
    return _while_off(host, settings)


def _is_held(host: HostCycle) -> bool:
    """Return whether somebody may be working on it, so that it is never switched."""
    return host.paused or host.holder is not Holder.PARKING


def _why_call_off(host: HostCycle, settings: CycleSettings) -> Reason | None:
    if host.holder is not Holder.PARKING:
        return Reason("parking_taken_over", "an operator has taken its maintenance")
    if host.late:
        return _FAILED
    if host.stuck:
        return Reason("emptying_stuck", "a server does not leave it")
    return _why_needed(host, settings)


def _why_needed(host: HostCycle, settings: CycleSettings) -> Reason | None:
    if host.order_age is not None:
        return _ORDERED
    if host.disabled:
        return None
    if not settings.enabled:
        return _OFF
    least = settings.wake_priority if host.wanted_by_victim else 0
    return _WANTED if host.wanted is not None and host.wanted >= least else None


def _while_shutting_down(
    host: HostCycle, settings: CycleSettings
) -> CycleAction | None:
    timeout = settings.off_timeout
    if host.late:
        if host.reads_off:
            return CycleAction(CycleStep.PARK, Reason("parked", "its power reads off"))
        if host.age > timeout and not host.overdue:
            text = f"it has no heartbeat, but does not read off after {timeout:g} s"
            return CycleAction(CycleStep.ALERT, Reason("not_off", text))
        return CycleAction(CycleStep.READ_POWER, Reason("not_off", "it is silent"))
    # It may refuse a successor because it is following the first request.
    if host.request.error and host.own_stage:
        why = Reason("shutdown_refused", host.request.error)
        return CycleAction(CycleStep.RETURN_FAILED, why)
    if host.age > timeout and host.beating:
        why = Reason("not_shut_down", f"it still runs after {timeout:g} s")
        return CycleAction(CycleStep.RETURN_FAILED, why)
    if host.request.begun or _is_held(host) or not (host.own_stage or host.beating):
        return None
    return CycleAction(CycleStep.ASK, Reason("host_empty", "it is empty"))


def _while_off(host: HostCycle, settings: CycleSettings) -> CycleAction | None:
    if host.beating:
        why = Reason("switched_on", "somebody else has switched it on")
        if host.stage is ParkingStage.WAKING or host.overdue:
            why = Reason("woken", "it has woken")
        return CycleAction(CycleStep.RETURN, why)
    if host.stage is ParkingStage.PARKED:
        ordered = host.order_age is not None and host.order_age < host.since_wake_failed
        due = ordered or host.since_wake_failed >= settings.retry_interval
        reason = _why_needed(host, settings) if due and not _is_held(host) else None
        return CycleAction(CycleStep.WAKE, reason) if reason else None
    if host.request.error:
        return CycleAction(
            CycleStep.GIVE_UP, Reason("not_switched_on", host.request.error)
        )
    if not host.request.begun:
        if _is_held(host):
            why = Reason("wake_held", "it is paused or in an operator's maintenance")
            return CycleAction(CycleStep.LEAVE_OFF, why)
        return CycleAction(CycleStep.SWITCH_ON, Reason("waking", "it is to wake"))
    if host.age > settings.wake_timeout and host.request.done:
        text = f"it has no heartbeat after {settings.wake_timeout:g} s"
        return CycleAction(CycleStep.GIVE_UP, Reason("not_woken", text))
    return None
