import dataclasses
import random

import pytest

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.experiment import policies
from nova_uniserver.simulation.experiment.draws import BootRequest, Change
from nova_uniserver.simulation.experiment.results import Estimate
from tests.unit.simulation.experiment.staged import (
    DAY,
    DEFAULTS,
    assuming,
    lasting,
    play,
)

DIES = [Change(1000, None)]


def seconds_down(figures):
    return pytest.approx(figures["high_downtime_h"] * 3600, abs=0.01)


def warned(lead):
    return [Change(1000 - lead, State.UNRELIABLE), *DIES]


def test_one_host_rejects_by_erlangs_loss_formula():
    chance, load, time, requests = random.Random(1), 5, 0, []
    for _ in range(20_000):
        time += chance.expovariate(load)
        requests.append(BootRequest(time, 1, chance.expovariate(1)))
    expected = 1
    for places in range(1, 7):
        expected = load * expected / (places + load * expected)

    figures = play(requests, [[]], duration=time + 1)

    assert figures["rejected_1"] == pytest.approx(expected, abs=0.01)


def test_a_killed_server_is_down_for_detection_and_evacuation():
    figures = play(lasting(3), [DIES, []])
    assert figures["high_killed"] == 1
    assert seconds_down(figures) == 60 + 30


def test_without_recovery_it_is_down_for_the_rest_of_its_life():
    figures = play([BootRequest(0, 3, 5000)], [DIES, []], policies.SM_R)
    assert seconds_down(figures) == 4000


def test_without_room_it_is_down_until_its_host_is_back():
    figures = play(lasting(3, 3), [[*DIES, Change(4000, State.UNRELIABLE)], []])
    assert seconds_down(figures) == 3000


def test_it_waits_for_a_slot_in_the_order_of_priority():
    limits = dataclasses.replace(DEFAULTS.limits, evacuations=1)
    settings = dataclasses.replace(DEFAULTS, limits=limits)
    late = [Change(0, None), Change(500, State.RELIABLE)]
    figures = play(lasting(0, 0, 3, time=1), [DIES, late], settings=settings)
    assert figures["killed_0"] == pytest.approx(2 / 3)
    assert seconds_down(figures) == 90


def test_one_whose_destination_dies_is_evacuated_again_and_killed_once():
    figures = play(lasting(3), [DIES, [Change(1070, None)], []])
    assert figures["high_killed"] == 1
    assert seconds_down(figures) == 60 + 30 + 30


def guarded(operator_time=86400, **limits):
    guards = dataclasses.replace(DEFAULTS.guards, **limits)
    return dataclasses.replace(
        assuming(rack_size=1, operator_time=operator_time), guards=guards
    )


def test_a_fence_over_the_hourly_limit_waits_for_the_hour_to_pass():
    courses = [[Change(1100, None)], DIES, []]
    figures = play(lasting(3), courses, settings=guarded(max_fences_per_hour=1))
    assert seconds_down(figures) == 1060 + 3600 + 30 - 1100


def test_an_operator_orders_the_fence_that_a_guard_holds_back():
    courses = [[Change(1100, None)], DIES, []]
    figures = play(lasting(3), courses, settings=guarded(900, max_fences_per_hour=1))
    assert seconds_down(figures) == 60 + 900 + 30


def test_too_many_silent_hosts_stop_fences_until_settle_time_after_a_return():
    courses = [DIES, [*DIES, Change(4000, State.RELIABLE)], [], []]
    figures = play(lasting(3), courses, settings=guarded(max_silent=1))
    assert seconds_down(figures) == 4000 + 120 + 30 - 1000


@pytest.mark.parametrize(("lead", "killed"), [(39, 1), (41, 0)])
def test_a_warning_saves_a_server_if_it_outlasts_the_migration(lead, killed):
    figures = play(lasting(3), [warned(lead), []])
    assert (figures["high_killed"], figures["migrations"]) == (killed, 1 - killed)


def test_a_drain_takes_the_highest_priority_first_and_leaves_low_priority():
    late = [Change(0, None), Change(500, State.RELIABLE)]
    figures = play(lasting(0, 3, time=1), [warned(500), late])
    assert (figures["killed_0"], figures["killed_3"]) == (0.5, 0)
    figures = play(lasting(2, 3, time=1), [warned(50), late])
    assert (figures["killed_2"], figures["killed_3"]) == (0.5, 0)


def test_a_migration_that_misses_its_deadline_saves_nobody():
    figures = play(lasting(3), [warned(900), []], settings=assuming(migration_time=50))
    assert (figures["high_killed"], figures["migrations"]) == (1, 0)


def test_a_victim_is_restored_once_the_newcomer_has_gone():
    requests = [
        *lasting(1, 1, 1),
        BootRequest(10, 3, 100),
        *lasting(1, 1, 1, 1, time=500),
    ]
    figures = play(requests, [[]])
    assert figures["evictions"] == 1
    assert figures["rejected_1"] == 1 / 8


def test_the_report_restores_no_victim_of_a_drain():
    requests = [BootRequest(1, 3, 2000), *lasting(2, 2, time=600)]
    late = [Change(0, None), Change(500, State.RELIABLE)]
    figures = play(requests, [[Change(1000, State.UNRELIABLE)], late], policies.SM_R)
    assert figures["evictions"] == 1
    assert seconds_down(figures) == DAY - 1000


def test_the_report_lets_priority_3_evict_priority_2_and_we_do_not():
    requests = [*lasting(2, 2), *lasting(3, time=10)]
    assert play(requests, [[]], policies.SM_R)["unserved_2"] == pytest.approx(1 / 3)
    assert play(requests, [[]])["rejected_3"] == pytest.approx(1 / 3)


def test_the_cap_on_evictions_holds():
    capped = dataclasses.replace(DEFAULTS.preemption, max_per_hour=3)
    settings = dataclasses.replace(DEFAULTS, preemption=capped)
    requests = [*lasting(*[1] * 6), *lasting(2, 2, time=10), *lasting(2, time=3611)]
    figures = play(requests, [[]], settings=settings)
    assert figures["evictions"] == 4
    assert figures["rejected_2"] == pytest.approx(1 / 9)


def test_energy_goes_with_the_square_of_the_voltage():
    figures = play(lasting(1), [[]], margins=[Margins.EXTENDED])
    assert figures["energy"] == pytest.approx((929 / 1147) ** 2)
    assert play(lasting(1), [[]])["energy"] == 1


@pytest.mark.parametrize(("back", "nominal"), [(False, 0.75), (True, 0.25)])
def test_a_host_that_can_switch_retreats(back, nominal):
    settings = dataclasses.replace(DEFAULTS, retreat=True, return_to_extended=back)
    course = [Change(DAY / 4, State.UNRELIABLE), Change(DAY / 2, State.RELIABLE)]
    figures = play(lasting(0), [course], settings=settings, margins=[Margins.EXTENDED])
    assert figures["nominal_share"] == nominal


def test_the_old_rule_switches_one_host_in_each_interval():
    margins, requests = [Margins.EXTENDED] * 4, [*lasting(3, 3), *lasting(3, time=1800)]
    figures = play(requests, [[]] * 4, policies.NOSM_NOMIG, margins=margins)
    assert figures["rejected_3"] == pytest.approx(1 / 3)
    assert figures["nominal_share"] == pytest.approx(0.5, abs=0.01)


def test_the_interval_is_students():
    assert Estimate.of([1, 2, 3]) == (2, pytest.approx(4.3027 / 3**0.5, rel=1e-4))
    assert Estimate.of([5]) == (5, None)
