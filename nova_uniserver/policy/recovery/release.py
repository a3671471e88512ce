"""Decides when a fenced host that has come back may rejoin the cloud.

The host will start its servers that are active. So none of them may be on its way to
another host, and what our failed evacuations did to them is undone first.
"""

import enum
from collections.abc import Collection

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import (
    EvacuationCase,
    EvacuationSettings,
    WantedPower,
)

HOST_BACK = Reason("host_back", "its host is back before it could be evacuated")


class ReleaseStep(enum.Enum):
    #: The host is not released yet.
    WAIT = enum.auto()
    LEAVE_IN_ERROR = enum.auto()
    RESET = enum.auto()
    STOP = enum.auto()
    RESTART = enum.auto()


def obstacle(
    case: EvacuationCase,
    dead: Collection[str],
    now: float,
    settings: EvacuationSettings,
) -> Reason | None:
    """Return why a server keeps its host from being released. It is the subject."""
    if evacuation.under_way(case, dead, now, settings):
        return Reason("evacuation_under_way", "is being evacuated")
    if remedy := evacuation.holds_its_host(case, dead):
        text = f"has an evacuation that has broken off; {remedy}"
        return Reason("evacuation_broken_off", text)
    return None


def needs_repair(case: EvacuationCase) -> bool:
    """Return whether our tries have changed a server, or undone its owner's request."""
    # Our reset for an evacuation has removed the task of that request.
    reset = (case.state, case.task) == ("active", None)
    return evacuation.spoiled(case) or bool(reset and evacuation.wish(case))


def plan_repair(
    case: EvacuationCase, copy: Reason | None, *, running: bool
) -> list[tuple[ReleaseStep, Reason]]:
    """Return a server's repairs. Copy is why it may run on another host."""
    if copy:
        # Its host starts no server that is in ERROR.
        harmless = (case.state, case.task) == ("error", None)
        return [(ReleaseStep.LEAVE_IN_ERROR if harmless else ReleaseStep.WAIT, copy)]
    steps = [ReleaseStep.RESET] if evacuation.spoiled(case) else []
    if evacuation.wish(case) is WantedPower.STOP:
        steps.append(ReleaseStep.STOP)
    elif evacuation.wish(case) is WantedPower.START and not running:
        steps.append(ReleaseStep.RESTART)
    return [(step, HOST_BACK) for step in steps]
