"""Reports a host's state when it has changed."""

from nova_uniserver.cloud.bulletin import Bulletin
from nova_uniserver.policy.margins import RISK_PERIOD, Margins, extended_risk
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


def report(host: str, before: Bulletin | None, now: Bulletin) -> None:
    if not before or (before.status.state, before.since) != (
        now.status.state,
        now.since,
    ):
        _report_state(host, before, now)
    if now.part and not (before and before.part == now.part):
        events.emit(
            Kind.FAILING_PART,
            f"Host {host} should have {now.part!r} checked or replaced, because its "
            f"errors keep the host {now.status.state.title()}",
            host=host,
            part=now.part,
        )


def _report_state(host: str, before: Bulletin | None, now: Bulletin) -> None:
    state, margins, reason = now.status.state, now.status.margins, now.reason
    if before and before.drill_ends and now.since < before.since:
        reason = "its drill is over"
    if margins is Margins.EXTENDED:
        reason += (
            f"; its extended margins add a risk of {extended_risk():.3g} "
            f"per {RISK_PERIOD} s"
        )
    events.emit(
        Kind.STATE,
        f"Host {host} is {state.title()}, because {reason}",
        host=host,
        state=state,
        margins=margins,
        part=now.part,
        drill="true" if now.drill_ends else "",
    )
