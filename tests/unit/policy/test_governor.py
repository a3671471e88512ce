import dataclasses
import random

import pytest

from nova_uniserver.policy.health import margins
from nova_uniserver.policy.health.margins import MarginHistory, Margins, MarginSettings
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.power import governor
from nova_uniserver.policy.power.governor import (
    Forecast,
    GovernorSettings,
    Host,
    Opening,
    Snapshot,
)
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling.placement import (
    HighPriorityHosts,
    HostStatus,
    LowPriorityHosts,
    PlacementSettings,
)

NOMINAL, EXTENDED = HostStatus(), HostStatus(margins=Margins.EXTENDED)
STRICT = PlacementSettings(HighPriorityHosts.NOMINAL, LowPriorityHosts.EXTENDED, 0.5)
LOOSE = dataclasses.replace(STRICT, high_priority_hosts=HighPriorityHosts.RELIABLE)
HIGH = Rank(3, True)


def host(name, free, status=NOMINAL, **more):
    return Host(name, status, {"VCPU": 100}, {"VCPU": free}, saving=101 - free, **more)


SPARE = host("spare", 100, governed=False)


def decide(*hosts, rise=20, rule=STRICT, trouble=False, **settings):
    snapshot = Snapshot(1000, hosts, Forecast(rise={"VCPU": rise}), rule, trouble)
    return governor.decide(snapshot, GovernorSettings(**settings))


def switches(*hosts, **more):
    return {each.host: each.reason.code for each in decide(*hosts, **more).switches}


def test_the_busiest_hosts_are_extended_and_the_emptiest_keeps_the_reserve():
    hosts = host("a", 90), host("b", 0), host("c", 40)
    assert list(switches(*hosts)) == ["b", "c"]
    assert list(switches(*hosts, rise=70)) == ["b"]
    assert list(switches(*hosts, max_extensions=1)) == ["b"]


def test_a_rise_switches_back_the_host_with_the_most_room_for_its_saving():
    hosts = host("a", 10), host("b", 0, EXTENDED), host("c", 60, EXTENDED)
    assert switches(*hosts) == {"c": "nominal_reserve"}
    # No switch helps once all room is nominal.
    assert decide(*hosts, rise=500).renewals == ["b"]


def test_room_counts_only_as_far_as_each_class_has_it():
    both = {"VCPU": 100, "MEMORY_MB": 100}
    lopsided = Host("a", NOMINAL, both, {"VCPU": 100, "MEMORY_MB": 1}, governed=False)
    assert switches(lopsided, Host("b", EXTENDED, both, both)) == {
        "b": "nominal_reserve"
    }


@pytest.mark.parametrize(
    ("rule", "allowed", "extends"),
    [
        (STRICT, False, False),
        (STRICT, True, False),
        (LOOSE, False, False),
        (LOOSE, True, True),
    ],
)
def test_high_priority_is_extended_only_if_both_options_allow(rule, allowed, extends):
    hosts = host("a", 0, protected=True), host("b", 0, EXTENDED, protected=True)
    found = switches(SPARE, *hosts, rule=rule, extend_high_priority=allowed)
    assert found == ({"a": "spare_room"} if extends else {"b": "high_priority"})


@pytest.mark.parametrize(
    "unfit",
    [
        {"status": HostStatus(State.UNRELIABLE)},
        {"status": HostStatus(blind=True)},
        {"status": HostStatus(suspect=True)},
        {"status": HostStatus(dry_run=True)},
        {"governed": False},
        {"usable": False},
        {"paused": True},
        {"nominal_until": 1001},
    ],
)
def test_a_host_is_not_extended(unfit):
    assert not switches(SPARE, host("a", 0, **unfit))


def test_fleet_wide_trouble_extends_and_renews_nobody_but_still_protects():
    hosts = host("a", 0), host("b", 0, EXTENDED), host("c", 0, EXTENDED, protected=True)
    back = governor.Switch("c", Margins.NOMINAL, governor.PROTECTED)
    assert decide(SPARE, *hosts, trouble=True) == ([back], [])


@pytest.mark.parametrize("seed", range(30))
def test_noise_in_the_demand_does_not_make_hosts_flap(seed):
    draw = random.Random(seed)
    hosts = {str(n): host(str(n), draw.randrange(101)) for n in range(20)}
    for round_ in range(30):
        rise = draw.uniform(180, 220)
        found = decide(*hosts.values(), rise=rise).switches
        for name, goal, _ in found:
            status = HostStatus(margins=goal)
            hosts[name] = dataclasses.replace(hosts[name], status=status)
            assert goal is Margins.EXTENDED, round_
        assert (
            sum(h.free["VCPU"] for h in hosts.values() if h.status == NOMINAL) >= rise
        )
    assert any(each.status == EXTENDED for each in hosts.values())


def test_the_forecast_is_the_largest_rise_within_the_horizon_and_fades():
    found, settings = Forecast(), GovernorSettings(horizon=100)
    for now, used in ((0, 500), (50, 510), (100, 540), (150, 545), (200, 0)):
        found = governor.forecast(found, now, {"VCPU": used}, settings)
    assert found.rise["VCPU"] == pytest.approx(40, abs=0.1)
    found = governor.forecast(found, 200 + governor.HALF_LIFE, {"VCPU": 900}, settings)
    assert found.rise["VCPU"] == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize(
    ("count", "together", "chosen"),
    [
        (1, False, []),
        (2, False, ["empty"]),
        (4, False, ["large"]),
        (5, False, ["large", "empty"]),
        (7, False, None),
        (3, True, ["large"]),
        (4, True, None),
    ],
)
def test_a_request_switches_back_the_fewest_hosts_or_none(count, together, chosen):
    openings = [
        Opening("nominal", NOMINAL, 1),
        Opening("large", EXTENDED, 3, free=0.5),
        Opening("empty", EXTENDED, 2, free=1),
        Opening("fixed", EXTENDED, 9, governed=False),
        Opening("failing", HostStatus(State.UNRELIABLE, Margins.EXTENDED), 9),
    ]
    found = governor.switch_back(openings, HIGH, STRICT, count, together=together)
    assert found == chosen


@pytest.mark.parametrize(("rank", "rule"), [(HIGH, LOOSE), (Rank(0, False), STRICT)])
def test_a_request_that_may_use_extended_hosts_switches_nothing(rank, rule):
    assert governor.switch_back([Opening("a", EXTENDED, 1)], rank, rule) is None


def test_each_setback_doubles_the_wait_that_follows_the_probation():
    settings, history = MarginSettings(Margins.NOMINAL, False, True, 5, 100), []
    past = margins.after_state(MarginHistory(), State.UNRELIABLE, 0, settings)
    assert past == MarginHistory(), "errors at nominal margins are no setback"
    for now in (1000, 2000, 3000):
        past = margins.after_reading(past, Margins.EXTENDED, now, settings)
        for state in (State.UNRELIABLE, State.UNAVAILABLE):
            past = margins.after_state(past, state, now, settings)
        past = margins.after_reading(past, Margins.NOMINAL, now, settings)
        past = margins.after_state(past, State.RELIABLE, now + 500, settings)
        history.append(past.waits_until - now - 500)
    assert history == [100, 200, 400]
