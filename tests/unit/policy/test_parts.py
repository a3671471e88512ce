"""What a host publishes about its parts."""

from nova_uniserver import conf
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Severity
from nova_uniserver.policy.health import conditions, judgement, parts
from nova_uniserver.policy.scheduling.placement import HostStatus

SETTINGS = conf.health.settings(conf.load([]))


def reports(*polls):
    """Return the reports after these polls, which are 100 seconds apart."""
    health, found = judgement.start(None, 0, SETTINGS), ()
    for number, (errors, holding) in enumerate(polls, 1):
        now = 100 * number
        health = judgement.observe(health, errors, now, SETTINGS)
        health = conditions.observe(health, holding, (), now, SETTINGS)
        found = parts.follow(found, health, errors, holding, now, SETTINGS)
    return found


def errors(count, severity=Severity.CORRECTED):
    return [ErrorCount(Component.MEMORY, severity, count, "A1")], []


def test_a_stray_error_on_a_reliable_host_publishes_nothing():
    assert reports(errors(1)) == ()


def test_a_parts_errors_count_from_its_first():
    polls = errors(1), errors(500), errors(2, Severity.UNCORRECTED), errors(9)
    found, suspect = reports(*polls)
    assert (suspect.condition, suspect.since, suspect.uncorrected) == (
        "suspect",
        300,
        2,
    )
    assert (found.since, found.corrected, found.uncorrected) == (100, 510, 2)


def test_more_corrected_errors_are_no_reason_to_publish():
    assert reports(errors(500), errors(7)) == reports(errors(500))


def test_a_disk_that_takes_its_verdict_back_keeps_its_date():
    failing = Condition(Component.DISK, "disk_failing", "sda", True, "")
    (found,) = reports(([], [failing]), ([], []), ([], []))
    assert (found.part, found.failing, found.since) == ("sda", True, 100)


def test_many_long_findings_are_cut_and_the_failing_ones_stay():
    holding = [
        Condition(Component.DISK, "worn", f"{n}{'x' * 999}", n == 499, "y" * 9999)
        for n in range(500)
    ]
    found = reports(([], holding))
    assert (len(found), found[0].failing) == (parts.MAX_REPORTS, True)
    summary = host_summary.HostSummary(HostStatus(), parts=found)
    assert len(host_summary.attach(None, summary)) < 20_000
