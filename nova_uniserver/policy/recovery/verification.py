"""Decides whether a fenced host, or another copy of its server, may still run."""

from typing import NamedTuple

from nova_uniserver.policy.migrations import EVACUATION
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation
from nova_uniserver.policy.recovery.evacuation import EvacuationCase
from nova_uniserver.policy.recovery.probes import Replies, Reply


class GuestReport(NamedTuple):
    """What a host's list of guests says of one server."""

    has_guest: bool
    #: The list was made after the server's own host was off.
    current: bool


def vouched_host_may_run(replies: Replies, *, silent: bool) -> str | None:
    """Return why a host may be on that an operator or its crash kernel called off.

    Its compute service would start no guest, and would send a heartbeat.
    """
    # A crash kernel refuses connections, so only an answer counts.
    if Reply.ANSWER in replies.values():
        return "it answers the probe"
    return None if silent else "it may have sent a heartbeat"


def needs_report(case: EvacuationCase, host: str) -> bool:
    """Return whether a host that the probe cannot reach must report its guests."""
    return evacuation.possible_copies(case)[host] or bool(_endings(case, host))


def possible_copy(
    case: EvacuationCase,
    host: str,
    report: GuestReport | None,
    *,
    beating: bool,
    exists: bool,
) -> Reason | None:
    """Return why a host that took part in a move may run the server."""
    if report and report.has_guest:
        text = f"its guest is on {host}, where a move has left it"
        return Reason("guest_elsewhere", text)
    if report and report.current:
        return None
    if report and beating:
        text = f"{host} cannot be asked, and has yet to report its guests to Nova"
        return Reason("awaiting_guest_list", text)
    # A migration that was rolled back is failed or cancelled. One in error may have
    # broken off after its guest had arrived.
    broke_off = exists and "error" in _endings(case, host)
    if broke_off or evacuation.possible_copies(case)[host]:
        text = f"a move to {host} is unfinished, and that host cannot be asked"
        return Reason("copy_not_ruled_out", text)
    return None


def _endings(case: EvacuationCase, host: str) -> set[str]:
    # A host removes its copy before it lets an evacuation fail.
    moves = (move for move in evacuation.open_moves(case) if move.kind != EVACUATION)
    return {move.status for move in moves if host in (move.source, move.destination)}
