"""What is particular to a maintenance: its moves, its return, and its silent hosts."""

import itertools

import pytest

from nova_uniserver import conf
from nova_uniserver.policy import migrations
from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery import drain, fencing, guards, maintenance
from nova_uniserver.policy.recovery.drain import DrainServer
from nova_uniserver.policy.recovery.maintenance import AwayServer
from nova_uniserver.policy.recovery.moves import Urgency
from nova_uniserver.policy.scheduling import preemption
from nova_uniserver.policy.scheduling.placement import HostStatus
from tests.unit.policy import test_fencing, test_guards
from tests.unit.policy.test_drain_plan import DEFAULTS, host, server

STOPPED = {"live_obstacle": Obstacle.STOPPED, "runs": False}
PRESUMED_EMPTY = {"in_maintenance": True, "presumed_empty": True}


def plan(*servers, **facts):
    steps = drain.plan(host(servers, state=State.RELIABLE, **facts), 0, DEFAULTS)
    return [(s.action.value, s.reason.code, s.destination) for s in steps]


@pytest.mark.parametrize(
    ("facts", "action", "code"),
    [
        ({}, "live-migrate", "maintenance"),
        (STOPPED, "cold-migrate", "maintenance"),
        (STOPPED | {"cold_obstacle": Obstacle.VPMEM}, "strand", "stopped"),
        # A running guest is restarted only with cold_migration.
        ({"live_obstacle": Obstacle.PASSTHROUGH}, "strand", "passthrough"),
        ({"task": "rebooting"}, "wait", "busy"),
    ],
)
def test_how_a_server_of_any_priority_leaves(facts, action, code):
    assert plan(server("s", 0, **facts), in_maintenance=True) == [(action, code, None)]


def test_an_exempt_server_stays_and_a_pause_holds_the_others():
    exempt = DrainServer("e", "e", Rank(3, True, exempt=True), 1)
    found = plan(exempt, server("s"), in_maintenance=True, paused=True)
    assert found == [("strand", "exempt", None), ("wait", "host_paused", None)]


def test_a_server_in_danger_is_more_urgent_than_one_that_only_has_to_leave():
    failing = host([], in_maintenance=True)
    assert drain.as_move(server("s", 3), failing).urgency is Urgency.UNRELIABLE_HOST
    assert drain.as_move(server("s", 0), failing).urgency is Urgency.MAINTENANCE


def test_only_the_servers_that_are_away_return_and_no_group_is_split():
    away = [server("a"), server("b", **STOPPED), server("c", group="g")]
    others = [server("d", group="g"), server("e")]
    assert plan(*away, *others, homes=dict.fromkeys("abc", "home")) == [
        ("live-migrate", "maintenance_return", "home"),
        ("cold-migrate", "maintenance_return", "home"),
        ("strand", "group_member_stays", None),
    ]


def test_a_server_leaves_a_host_in_maintenance_without_waiting_for_its_own():
    found = plan(server("a"), homes={"a": "home"}, in_maintenance=True)
    assert found == [("live-migrate", "maintenance", None)]


def move(path, status="completed", user="us", kind=migrations.LIVE, created=100):
    return kind, status, path[0], path[1:] or None, "s", user, None, created


@pytest.mark.parametrize(
    ("moves", "place", "back"),
    [
        ([move("hx")], AwayServer("x"), 0),
        ([move("hx"), move("xy")], AwayServer("y"), 0),
        ([move("hx"), move("xh")], None, 1),
        ([move("hx"), move("x", "error"), move("xh", "error")], AwayServer("x", 2), 0),
        ([move("hx"), move("xy", user="admin")], None, 0),
        ([move("hx", user="admin")], None, 0),
        ([move("hx", "error")], None, 0),
        ([move("hx", "done", kind=migrations.EVACUATION)], None, 0),
        ([move("hx", created=50)], None, 0),
        ([move("xy")], None, 0),
    ],
)
def test_who_is_away(moves, place, back):
    records = [Migration(n, str(n), *each) for n, each in enumerate(moves)]
    found = maintenance.moved_servers("h", 100, reversed(records), "us")
    assert (found.away.get("s"), len(found.back)) == (place, back)


def test_a_move_evicts_only_if_asked_or_off_a_failing_host_and_never_to_return():
    settings = conf.preemption.settings(conf.load())
    for failing, evict, homeward in itertools.product([False, True], repeat=3):
        source = HostStatus(State.UNRELIABLE if failing else State.RELIABLE)
        purpose = maintenance.purpose(source, evict=evict, homeward=homeward)
        evicts = preemption.may_preempt(Rank(3, True), purpose, settings)
        assert evicts == ((evict or failing) and not homeward)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (PRESUMED_EMPTY, "EXPECT host_empty"),
        (PRESUMED_EMPTY | {"unchecked": True}, ""),
        (PRESUMED_EMPTY | {"has_order": True}, "BEGIN ordered"),
        (PRESUMED_EMPTY | {"recovering": True}, "BEGIN silent"),
        ({"in_maintenance": True}, "BEGIN silent"),
    ],
)
def test_a_silent_host_is_fenced_only_with_servers_or_an_order(facts, expected):
    assert test_fencing.plan(test_fencing.case(**facts)) == [expected]


def test_a_maintenance_that_begins_during_a_fence_calls_it_off():
    case, fleet = test_fencing.case(), test_fencing.STABLE
    why = fencing.recheck(case, fleet, changed=False, paused=False, in_maintenance=True)
    assert why.code == "maintenance"


@pytest.mark.parametrize(
    ("facts", "trouble"),
    [
        (PRESUMED_EMPTY, False),
        (PRESUMED_EMPTY | {"unchecked": True}, True),
        ({"in_maintenance": True}, True),
    ],
)
def test_only_hosts_that_are_known_to_be_empty_count_for_no_guard(facts, trouble):
    late = test_guards.hosts(1, 30) + test_guards.hosts(9, 30, **facts)
    found = guards.find_trouble(late, 50, test_guards.CONTROLLERS, test_guards.SETTINGS)
    assert bool(found) == trouble
