import logging

from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.scheduling.placement import Census
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.outage import FleetReporter, Outage


def test_each_outage_and_its_end_are_reported_once_with_the_jobs_code():
    outage = Outage("The scheduler", "make room", reason="preemption")
    with events.listening((told := []).append):
        for _ in range(2):
            outage.worked()
            outage.failed(Unreachable("refused"))
            outage.failed(Unreachable("timed out"))
            outage.worked()
    assert [each.kind for each in told] == [Kind.FAULT, Kind.RECOVERED] * 2
    assert {each.reason for each in told} == {"preemption"}


def test_the_end_of_fleet_trouble_differs_from_the_end_of_a_failed_count():
    reporter, census = FleetReporter("The scheduler"), Census(hosts=4, not_reliable=3)
    with events.listening((told := []).append):
        reporter.failed(Unreachable("refused"))
        for in_trouble in (True, True, False, False):
            reporter.counted(census, in_trouble)
    assert [(each.kind, each.reason) for each in told] == [
        (Kind.FAULT, "host_count"),
        (Kind.RECOVERED, "host_count"),
        (Kind.FLEET_TROUBLE, "unreliable_share"),
        (Kind.RECOVERED, "unreliable_share"),
    ]


def test_the_log_line_has_the_code_after_the_sentence(caplog):
    with caplog.at_level(logging.INFO, "nova_uniserver"):
        events.emit(Kind.STRANDED, "The server stays", reason="no_room")
    assert caplog.messages == ["ALERT stranded: The server stays. [no_room]"]
