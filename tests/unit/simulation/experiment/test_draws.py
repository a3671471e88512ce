import collections
import dataclasses
import itertools
import math
import random
import statistics

import pytest
import scipy.stats

from nova_uniserver import conf
from nova_uniserver.conf.injector import InjectorSettings
from nova_uniserver.policy.health import injection, judgement
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.experiment import draws, policies, scenarios
from nova_uniserver.simulation.experiment.draws import SIZES, Change
from nova_uniserver.simulation.experiment.fleet import SimulatedFleet, draw_failures
from nova_uniserver.simulation.experiment.policies import Insight
from nova_uniserver.simulation.experiment.report import Report
from nova_uniserver.simulation.experiment.trial import Trial
from nova_uniserver.sources.injector import InjectorSource
from tests.unit.simulation.experiment.staged import DAY, DEFAULTS, assuming

MTTF, REPAIR = 518_400, 4 * 3600


@pytest.fixture(scope="module")
def fleet():
    return SimulatedFleet(200, 1, DEFAULTS)


def gaps(hosts, end, **changes):
    assumed, rack = assuming(**changes).assumed, [Margins.EXTENDED] * hosts
    drawn = draw_failures(rack, end, assumed, random.Random(1))
    return [b - a - REPAIR for times in drawn for a, b in itertools.pairwise(times)]


def test_gaps_are_weibull_with_the_stated_mean():
    wanted = scipy.stats.weibull_min(0.6, scale=MTTF / math.gamma(1 + 1 / 0.6))
    assert wanted.mean() == pytest.approx(MTTF)
    drawn = gaps(2, 2000 * MTTF, rack_hazard=1)
    assert scipy.stats.kstest(drawn, wanted.cdf).pvalue > 0.01


def test_a_rack_that_never_calms_down_fails_three_times_as_often():
    drawn = gaps(5, 300 * MTTF, failure_shape=1, rack_hazard_time=math.inf)
    assert statistics.fmean(drawn) == pytest.approx(MTTF / 3, rel=0.05)


def test_hosts_fail_no_more_in_their_first_month_than_their_mttf_says():
    rack, chance = [Margins.NOMINAL] * 20, random.Random(1)
    assumed = assuming(rack_hazard=1).assumed
    racks = [draw_failures(rack, 30 * DAY, assumed, chance) for _ in range(1000)]
    count = sum(len(times) for each in racks for times in each)
    assert count == pytest.approx(20_000 * 30 * DAY / (100 * MTTF), rel=0.12)


def test_requests_ask_for_seventy_percent_of_the_cores(fleet):
    days = [day * DAY for day in range(30)]
    asked = sum(
        SIZES[each.priority]
        for each in fleet.requests
        for day in days
        if each.time <= day < each.time + each.lifetime
    )
    assert asked / 30 / (200 * 12) == pytest.approx(0.7, abs=0.04)


def test_half_of_the_failures_are_announced_and_as_many_bursts_are_harmless(fleet):
    announced = sum(map(len, fleet.announced))
    assert announced / sum(map(len, fleet.failures)) == pytest.approx(0.5, abs=0.04)
    assert sum(map(len, fleet.bursts)) == announced
    sizes = [len(fleet.burst(time)) for times in fleet.bursts for time in times]
    assert (min(sizes), max(sizes)) == (1, 50)
    assert statistics.median(sizes) == pytest.approx(51**0.5, abs=1.5)


def test_an_announcement_rises_from_1_to_600_errors_an_hour():
    fleet = SimulatedFleet(1, 1, assuming(min_warning=DAY))
    ahead = [end - t for end in range(DAY, DAY + 50) for t in fleet.announcement(end)]
    hours = collections.Counter(int(each // 3600) for each in ahead)
    for hour in (0, 12, 23):
        assert hours[hour] / 50 == pytest.approx(
            600 ** (1 - (hour + 0.5) / 24), rel=0.1, abs=0.4
        )
    assert max(hours) == 23


def test_the_oracle_knows_at_the_first_error_and_is_never_misled(fleet):
    calm = [host for host, times in enumerate(fleet.failures) if not times]
    assert any(fleet.course(host, Insight.ERRORS) for host in calm)
    assert not any(fleet.course(host, Insight.TRUTH) for host in calm)
    host = next(n for n, times in enumerate(fleet.announced) if len(times) > 3)
    course = fleet.course(host, Insight.TRUTH)
    for failure in fleet.announced[host]:
        first = max(min(fleet.announcement(failure)), 0)
        if failure < fleet.duration:
            assert [s for time, s in course if time <= first][-1] is not State.RELIABLE


def test_every_policy_meets_the_same_failures(fleet):
    for host, insight in itertools.product(range(6), Insight):
        deaths = {time for time, state in fleet.course(host, insight) if not state}
        drawn = {time for time in fleet.failures[host] if time < fleet.duration}
        assert drawn <= deaths
        assert all(any(0 <= t - d < REPAIR for d in drawn) for t in deaths)


def test_a_crashed_host_serves_a_probation():
    assert list(draws.follow([], [100], 9 * DAY, DEFAULTS)) == [
        Change(100, None),
        Change(100 + REPAIR, State.UNRELIABLE),
        Change(100 + REPAIR + DAY, State.RELIABLE),
    ]


def test_skipping_polls_delays_no_alarm_and_shifts_the_rest_by_less_than_a_bin():
    errors = sorted(SimulatedFleet(1, 1, assuming(min_warning=DAY)).announcement(DAY))
    news = collections.Counter(math.ceil(time / 10) * 10 for time in errors)
    current, polled = judgement.start(None, 0, DEFAULTS.health), []
    for now in range(0, 5 * DAY, 10):
        before, found = current.state, [injection.as_errors(news[now])]
        current = judgement.observe(current, found, now, DEFAULTS.health)
        if current.state is not before:
            polled.append(Change(now, current.state))

    course = list(draws.follow(errors, [], 5 * DAY, DEFAULTS))

    assert len(polled) == 4
    assert course[0] == polled[0]
    assert course == [(pytest.approx(t, abs=3600), state) for t, state in polled]


def test_the_reports_requests_ask_for_412_cores_of_high_priority():
    requests = Report(20, 1, DEFAULTS).requests
    assert [each.time for each in requests] == list(range(0, 256 * 30, 30))
    assert sum(SIZES[each.priority] for each in requests if each.priority > 1) == 412


def test_a_report_host_turns_unreliable_when_a_real_injector_would_make_it(tmp_path):
    settings = scenarios.REPORT.settings(conf.load())
    report, file = Report(2, 1, settings), tmp_path / "values"
    file.write_text("\n".join(map(repr, report.values(1))))
    rule = dataclasses.asdict(settings.injection)
    source = InjectorSource(
        InjectorSettings(values_file=file, interval=10, **rule),
        lambda: Margins.EXTENDED,
    )
    cursor, current = (
        source.read(None, -10).cursor,
        judgement.start(None, 0, settings.health),
    )
    for now in range(0, 7680, 10):
        reading = source.read(cursor, now)
        cursor = reading.cursor
        current = judgement.observe(current, reading.errors, now, settings.health)
        if current.state is not State.RELIABLE:
            break

    assert report.course(1, Insight.ERRORS)[0] == (now, State.UNRELIABLE)
    assert report.course(0, Insight.ERRORS) == []


def test_a_mild_burst_does_not_lengthen_a_probation():
    errors = [23 * 3600 + 72 * n for n in range(50)]
    course = list(draws.follow(errors, [1], 9 * DAY, DEFAULTS))
    assert course[-1] == (1 + REPAIR + DAY, State.RELIABLE)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_books_balance_when_hosts_die_faster_than_servers_move(seed):
    hectic = {"evacuation_time": 3600, "repair_time": 60, "extended_mttf": 7200}
    settings = assuming(duration=2 * DAY, **hectic)
    fleet = SimulatedFleet(10, seed, settings)
    trial = Trial(fleet, policies.REACTIVE, settings, switch_cures=False)
    trial.run([fleet.course(host, Insight.CRASHES) for host in range(10)])
    for host in trial.cloud.hosts:
        held = [*host.servers.values(), *host.incoming.values()]
        assert 0 <= host.free == 12 - sum(each.size for each in held)
        assert all(each.journey.destination is host for each in host.incoming.values())
