"""A host with the default settings, polled at the default interval."""

import dataclasses
import itertools

import pytest

from nova_uniserver import conf
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.health.history import SAMPLES_PER_BIN
from nova_uniserver.policy.health.model import Health, HealthSettings
from nova_uniserver.policy.lifecycle import Cause, State

HOUR, DAY = 3600, 86400
OPTIONS = conf.load()
SETTINGS = conf.health.settings(OPTIONS)
POLL = OPTIONS.uniserver.poll_interval
RELIABLE, UNRELIABLE, UNAVAILABLE = State.RELIABLE, State.UNRELIABLE, State.UNAVAILABLE


def corrected(count: int, component: Component = Component.MEMORY) -> ErrorCount:
    return ErrorCount(component, Severity.CORRECTED, count)


def uncorrected(component: Component = Component.MEMORY) -> ErrorCount:
    return ErrorCount(component, Severity.UNCORRECTED, 1)


class Host:
    def __init__(self, settings: HealthSettings = SETTINGS) -> None:
        self.settings = settings
        self.now = 1_700_000_000.0
        self.health = judgement.start(None, self.now, settings)
        self.states_seen = {self.health.state}

    @property
    def state(self) -> State:
        return self.health.state

    def poll(self, *errors: ErrorCount) -> State:
        self.now += POLL
        self.health = judgement.observe(self.health, errors, self.now, self.settings)
        self.states_seen.add(self.state)
        return self.state

    def wait(self, seconds: float) -> State:
        for _ in range(round(seconds / POLL)):
            self.poll()
        return self.state

    def storm(self, seconds: float) -> State:
        for _ in range(round(seconds / POLL)):
            self.poll(corrected(10))
        return self.state

    def restart(self, **facts: bool) -> Health:
        return judgement.start(self.health, self.now + 300, self.settings, **facts)


def host_in(state: State) -> Host:
    host = Host()
    if state is UNRELIABLE:
        host.poll(corrected(100))
    elif state is UNAVAILABLE:
        host.storm(3 * HOUR)
    assert host.state is state
    return host


class TestStart:
    def test_a_first_start_is_reliable(self) -> None:
        first = judgement.start(None, 0, SETTINGS)
        assert (first.state, first.cause) == (RELIABLE, Cause.FIRST_START)

    def test_a_clean_reboot_from_reliable_is_reliable(self) -> None:
        after = Host().restart(rebooted=True)
        assert (after.state, after.cause) == (RELIABLE, Cause.CLEAN_REBOOT)

    def test_a_crash_means_unreliable_for_one_probation(self) -> None:
        host = Host()
        host.health = host.restart(rebooted=True, stopped_cleanly=False)
        host.now = host.health.since
        assert host.health.cause is Cause.CRASH
        assert host.wait(DAY - POLL) is UNRELIABLE
        assert host.poll() is RELIABLE

    def test_a_fenced_host_is_unreliable(self) -> None:
        after = Host().restart(rebooted=True, fenced=True)
        assert (after.state, after.cause) == (UNRELIABLE, Cause.FENCE)

    def test_a_reboot_while_unreliable_means_unreliable(self) -> None:
        after = host_in(UNRELIABLE).restart(rebooted=True)
        assert (after.state, after.cause) == (UNRELIABLE, Cause.SUSPECT_REBOOT)

    @pytest.mark.parametrize("state", [UNRELIABLE, UNAVAILABLE])
    def test_no_start_improves_a_state_or_its_probation(self, state: State) -> None:
        host, names = host_in(state), ["rebooted", "stopped_cleanly", "fenced"]
        for facts in itertools.product([False, True], repeat=len(names)):
            after = host.restart(**dict(zip(names, facts, strict=True)))
            assert after.state is state
            assert after.probation_ends >= host.health.probation_ends

    def test_a_reboot_does_not_shorten_a_probation(self) -> None:
        host = Host()
        host.poll(uncorrected())
        assert host.restart(rebooted=True).probation_ends == host.now + 7 * DAY

    def test_a_lost_state_file_means_unreliable(self) -> None:
        assert judgement.start(None, 0, SETTINGS, state_lost=True).state is UNRELIABLE

    @pytest.mark.parametrize("state", State)
    def test_a_killed_service_changes_nothing(self, state: State) -> None:
        host = host_in(state)
        assert host.restart(stopped_cleanly=False) == host.health

    def test_an_old_fence_does_not_lift_a_host_out_of_unavailable(self) -> None:
        assert host_in(UNAVAILABLE).restart(fenced=True).state is UNAVAILABLE


class TestDefaults:
    @pytest.mark.parametrize("gap", [0, 60, *range(HOUR, 25 * HOUR, 2 * HOUR)])
    def test_one_or_two_stray_errors_change_nothing(self, gap: int) -> None:
        host = Host()
        host.poll(corrected(1))
        host.wait(gap)
        host.poll(corrected(1))
        host.wait(2 * DAY)
        assert host.states_seen == {RELIABLE}

    @pytest.mark.parametrize("counts", [[100], [16, 17, 17, 16, 17, 17]])
    def test_100_errors_in_a_minute_mean_unreliable_at_the_next_poll(
        self, counts: list[int]
    ) -> None:
        host = Host()
        assert {host.poll(corrected(count)) for count in counts} == {UNRELIABLE}
        assert host.health.cause is Cause.RISK

    def test_one_uncorrected_error_means_unreliable_at_the_next_poll(self) -> None:
        host = Host()
        assert host.poll(uncorrected()) is UNRELIABLE
        assert host.health.cause is Cause.UNCORRECTED

    def test_ten_a_day_mean_unreliable_within_two_days_and_no_worse(self) -> None:
        host, states = Host(), []
        for _ in range(40):
            host.wait(DAY / 10 - POLL)
            states.append(host.poll(corrected(1)))
        assert set(states[19:]) == {UNRELIABLE}
        assert UNAVAILABLE not in host.states_seen

    def test_a_storm_means_unavailable_once_it_reaches_a_third_bin(self) -> None:
        host = Host()
        assert host.storm(2 * HOUR) is UNRELIABLE
        assert host.storm(POLL) is UNAVAILABLE
        assert host.health.cause is Cause.STORM

    def test_one_huge_burst_and_a_later_stray_error_are_no_storm(self) -> None:
        host = Host()
        host.poll(corrected(10**9))
        host.wait(4 * HOUR)
        host.poll(corrected(1))
        assert host.wait(3 * DAY) is RELIABLE
        assert host.states_seen == {RELIABLE, UNRELIABLE}

    def test_uncorrected_errors_mean_unavailable_only_in_a_later_bin(self) -> None:
        host = Host()
        host.poll(uncorrected(), uncorrected())
        host.wait(HOUR - 2 * POLL)
        assert host.poll(uncorrected()) is UNRELIABLE
        assert host.poll(uncorrected()) is UNAVAILABLE
        assert host.health.cause is Cause.SECOND_UNCORRECTED


class TestWorsening:
    def test_with_equal_thresholds_a_storm_leads_straight_to_unavailable(self) -> None:
        host = Host(dataclasses.replace(SETTINGS, unreliable_threshold=0.9))
        for count in (1, 1, 10_000):
            host.wait(HOUR)
            host.poll(corrected(count))
        assert host.states_seen == {RELIABLE, UNAVAILABLE}

    def test_deferred_errors_count_as_corrected_ones_do(self) -> None:
        error = ErrorCount(Component.MEMORY, Severity.DEFERRED, 100)
        assert Host().poll(error) is UNRELIABLE

    def test_a_risk_that_rises_without_new_errors_changes_nothing(self) -> None:
        host = Host()
        host.poll(corrected(5))
        host.wait(5 * HOUR)
        samples = host.health.histories[Component.MEMORY].samples
        risk = SETTINGS.predictor.predict(samples, host.now).risk
        assert risk > SETTINGS.unreliable_threshold
        assert host.poll(corrected(0), corrected(1, Component.CPU)) is RELIABLE

    def test_a_long_storm_leaves_a_history_of_bounded_size(self) -> None:
        host = Host(dataclasses.replace(SETTINGS, bin_width=6 * HOUR, storm_bins=1))
        host.storm(2 * DAY)
        samples = host.health.histories[Component.MEMORY].samples
        assert len(samples) <= 4 * SAMPLES_PER_BIN
        assert sum(sample.errors for sample in samples) == 10 * DAY / POLL


class TestProbation:
    def test_unavailable_improves_by_one_step_for_each_probation(self) -> None:
        host = host_in(UNAVAILABLE)
        assert host.wait(DAY) is UNAVAILABLE
        assert host.wait(DAY) is UNRELIABLE
        assert host.health.cause is Cause.PROBATION
        assert host.wait(host.health.since + DAY - POLL - host.now) is UNRELIABLE
        assert host.poll() is RELIABLE

    def test_probation_starts_when_the_risk_falls_below_the_threshold(self) -> None:
        host = host_in(UNRELIABLE)
        samples = host.health.histories[Component.MEMORY].samples
        threshold = SETTINGS.unreliable_threshold
        while SETTINGS.predictor.predict(samples, host.now).risk >= threshold:
            host.poll()
        assert host.wait(DAY - 2 * POLL) is UNRELIABLE
        assert host.poll() is RELIABLE

    def test_an_uncorrected_error_is_forgiven_after_a_week(self) -> None:
        host = Host()
        host.poll(uncorrected())
        host.wait(3 * DAY)
        host.poll(corrected(1))
        assert host.wait(4 * DAY - 2 * POLL) is UNRELIABLE
        assert host.poll() is RELIABLE
        assert host.poll(uncorrected()) is UNRELIABLE

    def test_time_in_which_nobody_watched_does_not_count(self) -> None:
        host = Host()
        host.poll(uncorrected())
        host.now += 7 * DAY
        host.health = judgement.postpone(host.health, HOUR)
        assert host.wait(HOUR - POLL) is UNRELIABLE
        assert host.poll() is RELIABLE

    @pytest.mark.parametrize("state", State)
    def test_a_reset_means_reliable_and_clears_the_history(self, state: State) -> None:
        host = host_in(state)
        host.poll(corrected(1))
        host.health = judgement.reset(host.health, host.now)
        assert (host.state, host.health.histories) == (RELIABLE, {})
        assert host.poll(corrected(1)) is RELIABLE


class TestClockSetBack:
    def test_probation_does_not_last_until_the_clock_catches_up(self) -> None:
        host = Host()
        host.poll(uncorrected())
        host.now -= 365 * DAY
        assert host.wait(7 * DAY) is UNRELIABLE
        assert host.poll() is RELIABLE

    def test_a_storm_is_still_seen_to_go_on(self) -> None:
        host = Host()
        host.storm(1.5 * HOUR)
        host.now -= 365 * DAY
        assert host.storm(HOUR) is UNAVAILABLE

    def test_a_second_uncorrected_error_still_counts(self) -> None:
        host = Host()
        host.poll(uncorrected())
        host.now -= 365 * DAY
        host.wait(HOUR)
        assert host.poll(uncorrected()) is UNAVAILABLE

    def test_a_storm_that_is_long_over_does_not_come_back(self) -> None:
        host = host_in(UNAVAILABLE)
        assert host.wait(4 * DAY) is RELIABLE
        host.now -= 365 * DAY
        assert host.poll(corrected(1)) is RELIABLE


class TestComponents:
    def test_errors_of_different_components_do_not_add_up(self) -> None:
        assert Host().poll(*(corrected(4, each) for each in Component)) is RELIABLE
        assert Host().poll(corrected(16)) is UNRELIABLE

    def test_the_worst_component_counts_and_is_named(self) -> None:
        host = Host()
        assert (
            host.poll(corrected(2_000_000, Component.PCIE), corrected(1)) is UNRELIABLE
        )
        assert "pcie: rising errors" in host.health.reason

    def test_an_uncorrected_error_elsewhere_is_not_a_second_one(self) -> None:
        host = Host()
        host.poll(uncorrected())
        host.wait(2 * HOUR)
        assert host.poll(uncorrected(Component.DISK)) is UNRELIABLE

    def test_bursts_in_different_components_are_no_storm(self) -> None:
        host = Host()
        for component in Component:
            host.poll(corrected(10_000, component))
            host.wait(HOUR - POLL)
        assert host.states_seen == {RELIABLE, UNRELIABLE}
