"""A host's verdict over time, as its clock, its sight and its parts change."""

import dataclasses

import pytest

from nova_uniserver import conf
from nova_uniserver.cloud import codec
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compute.health import startup, state_file
from nova_uniserver.compute.health.monitor import Monitor
from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Severity
from nova_uniserver.policy.health.history import ErrorHistory
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.policy.prediction import Sample
from nova_uniserver.policy.scheduling.placement import HostStatus
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.metrics import Metrics
from nova_uniserver.sources.reader import PollResult
from tests.unit.compute.test_state_file import RECORD

HOUR, DAY, YEAR, START = 3600, 86400, 365 * 86400, 1_800_000_000
SETTINGS = conf.health.settings(conf.load())
RELIABLE, UNRELIABLE, UNAVAILABLE = State
MEMORY, DISK = Component.MEMORY, Component.DISK
FAILING = Condition(DISK, "disk_failing", "sda", True, "it says so")
HOT = Condition(DISK, "hot", "sdb", False, "it is hot")


def corrected(count):
    return ErrorCount(MEMORY, Severity.CORRECTED, count)


def uncorrected(component=MEMORY, part=""):
    return ErrorCount(component, Severity.UNCORRECTED, 1, part)


class Host:
    def __init__(self, past=None):
        self.wall, self.boots, self.conditions, self.blind = START, 0, (), ()
        self.replaced = ()
        self.begin(past or startup.PreviousRun())

    def begin(self, past):
        self.uptime, self.boots = 0, self.boots + 1
        self.record = startup.first_record(past, str(self.boots), self.wall, SETTINGS)
        health, now = self.record.health, self.record.watched_until
        self.monitor = Monitor(
            Executor("Host a", False, host="a"), health, SETTINGS, self.read, now, 0
        )
        self.poll()

    def reboot(self, *, cleanly=True, clock_jump=0):
        record = dataclasses.replace(
            self.record,
            stopped_cleanly=cleanly,
            health=self.monitor.health,
            watched_until=self.monitor.now,
        )
        stored = codec.decode(state_file.StateRecord, codec.parse(codec.encode(record)))
        self.wall += clock_jump
        self.begin(startup.PreviousRun(stored))

    def read(self, now):
        unwatched = dict.fromkeys(self.blind, "nobody watches")
        blind = MEMORY in unwatched
        found = PollResult(self.errors, {}, (), blind, self.conditions, unwatched)
        return dataclasses.replace(found, replaced=self.replaced)

    def poll(self, *errors, after=0):
        self.errors = errors
        self.wall, self.uptime = self.wall + after, self.uptime + after
        self.monitor.poll(self.wall, self.uptime)
        return self.monitor.health.state


@pytest.mark.parametrize("error", [-START, -YEAR, -DAY, DAY, 100 * YEAR])
class TestWrongClock:
    def test_the_rest_of_the_probation_is_served(self, error):
        host = Host()
        host.poll(uncorrected())
        host.poll(after=2 * DAY)
        host.reboot(clock_jump=error)
        host.poll(after=HOUR)
        host.reboot()
        host.wall -= error
        assert host.poll(after=5 * DAY - HOUR - 10) is UNRELIABLE
        assert host.poll(after=10) is RELIABLE

    def test_errors_are_not_forgotten(self, error):
        host = Host()
        host.poll(corrected(3))
        host.reboot(clock_jump=error)
        assert host.poll(corrected(1), after=10) is RELIABLE
        host.wall -= error
        assert host.poll(corrected(4), after=10) is UNRELIABLE

    def test_a_crash_gets_its_true_date_and_its_whole_probation(self, error):
        host = Host()
        host.reboot(cleanly=False, clock_jump=error)
        host.wall -= error
        assert host.poll(after=DAY - 10) is UNRELIABLE
        assert host.monitor.health.since == START
        assert host.poll(after=10) is RELIABLE


def test_time_while_off_lies_between_two_uncorrected_errors():
    host = Host()
    host.poll(uncorrected())
    host.reboot(cleanly=False, clock_jump=2 * HOUR)
    assert host.poll(uncorrected()) is UNAVAILABLE


def test_a_file_of_the_first_release_loses_no_probation_to_the_clock():
    host = Host(startup.PreviousRun(RECORD))
    assert host.poll(after=7 * DAY - 10) is UNRELIABLE
    assert host.poll(after=10) is RELIABLE


def test_a_harmless_error_in_a_file_of_the_first_release_is_no_suspect():
    health = dataclasses.replace(
        RECORD.health,
        cause=Cause.CRASH,
        reason="it crashed",
        histories={Component.PCIE: ErrorHistory((Sample(1699999000, 1),))},
    )
    host = Host(startup.PreviousRun(dataclasses.replace(RECORD, health=health)))
    host.blind = [Component.PCIE]
    assert host.poll(after=7 * DAY) is RELIABLE


@pytest.mark.parametrize(
    ("saved", "published", "state"),
    [
        (RELIABLE, HostSummary(HostStatus(UNAVAILABLE), revision=4), UNAVAILABLE),
        (UNAVAILABLE, HostSummary(HostStatus(UNRELIABLE), revision=4), UNAVAILABLE),
        (UNRELIABLE, HostSummary(HostStatus(RELIABLE), revision=4), UNRELIABLE),
        (RELIABLE, HostSummary(HostStatus(UNAVAILABLE), revision=3), RELIABLE),
        (
            RELIABLE,
            HostSummary(HostStatus(UNRELIABLE), drill_ends=1, revision=4),
            RELIABLE,
        ),
    ],
)
def test_a_published_state_counts_if_it_is_newer_worse_and_real(
    saved, published, state
):
    health = dataclasses.replace(RECORD.health, state=saved)
    record = dataclasses.replace(RECORD, health=health, revision=3)
    assert Host(startup.PreviousRun(record, published=published)).poll() is state


class TestBlindness:
    def test_probation_waits_for_the_component_that_has_caused_it(self):
        host = Host()
        host.poll(uncorrected(DISK))
        host.blind = [DISK]
        assert host.poll(after=YEAR) is UNRELIABLE
        host.blind = [MEMORY]
        assert host.poll(after=YEAR) is UNRELIABLE
        assert host.poll(after=7 * DAY - 10) is UNRELIABLE
        assert host.poll(after=10) is RELIABLE

    def test_a_crash_of_a_blind_host_weighs_as_an_uncorrected_error(self):
        host = Host()
        host.blind = list(Component)
        host.reboot(cleanly=False)
        assert host.poll(after=7 * DAY - 10) is UNRELIABLE
        assert host.poll(after=20) is RELIABLE


class TestConditions:
    @pytest.fixture
    def host(self):
        host = Host()
        host.conditions = (FAILING,)
        assert host.poll() is UNRELIABLE
        return host

    def test_a_replacement_ends_what_the_parts_errors_have_caused(self, host):
        host.poll(uncorrected(DISK, "sda"))
        assert host.poll(uncorrected(DISK, "sda"), after=DAY) is UNAVAILABLE
        host.conditions, host.replaced = (), ("sda",)
        host.reboot()
        health = host.monitor.health
        assert (health.state, health.cause, health.part) == (RELIABLE, Cause.REPAIR, "")

    @pytest.mark.parametrize("error", [uncorrected(), uncorrected(DISK, "sdb")])
    def test_a_replacement_does_not_end_another_parts_probation(self, host, error):
        host.poll(error)
        host.conditions, host.replaced = (), ("sda",)
        assert host.poll(after=7 * DAY - 10) is UNRELIABLE
        assert host.monitor.health.cause is Cause.UNCORRECTED
        assert host.poll(after=10) is RELIABLE

    @pytest.mark.parametrize(("days", "state"), [(0.5, UNRELIABLE), (2, RELIABLE)])
    def test_a_crashs_probation_runs_beside_a_condition(self, host, days, state):
        host.reboot(cleanly=False)
        assert host.poll(after=days * DAY) is UNRELIABLE
        host.conditions, host.replaced = (), ("sda",)
        assert host.poll() is state

    def test_a_part_that_recovers_by_itself_serves_a_probation(self, host):
        host.poll(after=YEAR)
        host.conditions = ()
        assert host.poll() is UNRELIABLE
        assert host.poll(after=DAY - 10) is UNRELIABLE
        assert host.poll(after=10) is RELIABLE

    def test_a_part_that_recovers_by_itself_keeps_its_errors(self, host):
        host.poll(uncorrected(DISK, "sda"))
        host.conditions = ()
        assert host.poll(uncorrected(DISK, "sda"), after=DAY) is UNAVAILABLE
        assert host.poll(after=7 * DAY - 10) is UNAVAILABLE

    @pytest.mark.parametrize(("wait", "state"), [(60, RELIABLE), (DAY, UNRELIABLE)])
    def test_a_reset_explains_only_an_end_that_follows_it(self, host, wait, state):
        host.monitor.reset()
        assert host.poll() is UNRELIABLE
        host.conditions = ()
        assert host.poll(after=wait) is state

    def test_the_last_of_two_failing_parts_is_named(self, host):
        other = dataclasses.replace(FAILING, part="sdc")
        for host.conditions in [(FAILING, other), (other,)]:
            assert host.poll(after=YEAR) is UNRELIABLE
        assert host.monitor.health.part_to_replace == "sdc"

    def test_a_warning_is_an_alert_again_only_after_a_quiet_day(self):
        host, counts = Host(), []
        with events.listening((told := []).append):
            for host.conditions, wait in [
                *[((HOT,), 0), ((HOT,), YEAR), ((), 10)],
                *[((HOT,), HOUR), ((), 10), ((HOT,), DAY)],
            ]:
                assert host.poll(after=wait) is RELIABLE
                counts.append(sum(each.kind is Kind.PART_WARNING for each in told))
        assert counts == [1, 1, 1, 1, 1, 2]

    def test_the_metrics_have_each_condition_while_it_holds(self):
        host, metrics = Host(), Metrics("compute")

        def shown():
            host.poll()
            return {
                (each.labels["part"], each.labels["condition"], each.labels["failing"])
                for family in metrics.registry.collect()
                for each in family.samples
                if each.name == "uniserver_host_condition"
            }

        with events.listening(metrics):
            host.conditions = FAILING, HOT
            assert shown() == {("sda", "disk_failing", "true"), ("sdb", "hot", "false")}
            host.conditions = (HOT,)
            assert shown() == {("sdb", "hot", "false")}
