import collections
import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from nova_uniserver import conf
from nova_uniserver.policy.recovery import moves
from nova_uniserver.policy.recovery.moves import Move, MoveLimits, Urgency

DEFAULTS = conf.recovery.limits(conf.load())
DRAINS = (Urgency.UNAVAILABLE_HOST, Urgency.UNRELIABLE_HOST)


def evacuation(name, priority=3, **more):
    return Move(name, priority, Urgency.EVACUATION, **more)


def drain(name, priority=3, source="a", **more):
    return Move(name, priority, Urgency.UNRELIABLE_HOST, source, **more)


def restore(name, priority=1, **more):
    return Move(name, priority, Urgency.RESTORE, **more)


def plan(ready, under_way=(), tight=False, **changes):
    limits = dataclasses.replace(DEFAULTS, **changes)
    return [each.server for each in moves.plan(ready, under_way, limits, tight=tight)]


def test_priority_comes_first_then_urgency_then_size():
    ready = [
        restore("restored", 2),
        evacuation("dead and low", 0),
        drain("large", 2, gib=8),
        drain("small", 2, "b", gib=1),
        Move("urgent", 2, Urgency.UNAVAILABLE_HOST, "c", gib=64),
        evacuation("dead", 2),
        drain("first", 3, "d"),
    ]
    expected = ["first", "dead", "urgent", "small", "large", "restored", "dead and low"]
    assert plan(ready) == expected


def test_each_source_has_its_own_limit():
    ready = [drain("a1"), drain("a2"), drain("b1", 2, "b"), drain("c1", source="c")]
    assert plan(ready, [drain("c0", source="c")]) == ["a1", "b1"]
    assert plan(ready, per_source=2) == ["a1", "a2", "c1", "b1"]


def test_servers_that_never_converge_cannot_starve_a_lesser_one():
    assert plan([drain("a", setbacks=1), drain("b", setbacks=1), drain("c", 2)]) == [
        "c"
    ]


def test_a_thousand_forged_states_leave_evacuations_all_their_slots():
    forged = [drain(f"s{n}", source=f"h{n}") for n in range(1000)]
    started = moves.plan(forged, [], DEFAULTS, tight=False)
    assert len(started) == 8
    assert len(plan([evacuation(f"e{n}", 0) for n in range(20)], started)) == 8


def test_in_tight_room_a_lower_priority_of_any_kind_waits_for_a_higher_one():
    ready = [evacuation("low", 1), drain("high", 3), restore("victim", 0)]
    assert plan(ready, tight=True) == ["high"]
    assert plan(ready[::2], [drain("high", placing=True)], tight=True) == []
    assert plan(ready[::2], [drain("high")], tight=True) == ["low"]


def test_an_operators_migrations_take_no_slot_from_evacuations():
    theirs = [drain(f"s{n}") for n in range(16)]
    assert len(plan([evacuation(f"e{n}") for n in range(20)], theirs)) == 8


def test_drains_hold_up_an_evacuation_for_a_limited_time():
    overdue = evacuation("low", 0, waited=moves.PLACING_TIME)
    assert plan([overdue], [drain("high", placing=True)], tight=True) == ["low"]
    assert plan([overdue], [evacuation("high", placing=True)], tight=True) == []


def test_a_server_that_waits_for_its_hosts_limit_holds_up_no_evacuation():
    ready = [drain("next"), evacuation("down", 0)]
    assert plan(ready, [drain("copying")], tight=True) == ["down"]


@st.composite
def any_move(draw):
    urgency = draw(st.sampled_from(Urgency))
    return Move(
        str(draw(st.uuids())),
        draw(st.integers(0, 3)),
        urgency,
        draw(st.sampled_from("abcd")) if urgency in DRAINS else None,
        setbacks=draw(st.integers(0, 1)) if urgency in DRAINS else 0,
    )


@given(
    st.lists(any_move(), min_size=4, max_size=25),
    st.builds(MoveLimits, st.integers(2, 8), st.integers(1, 4), st.integers(1, 2)),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_a_planner_that_is_killed_after_any_step_keeps_the_limits_and_finishes(
    waiting, limits, tight, random
):
    under_way, started, everybody = [], [], sorted(each.server for each in waiting)
    while waiting:
        chosen = moves.plan(waiting, under_way, limits, tight=tight)
        assert chosen or under_way
        # A successor knows only what Nova shows.
        for move in chosen[: random.randint(1, max(len(chosen), 1))]:
            placing = [each.priority for each in under_way if each.placing]
            assert not tight or move.priority >= max(placing, default=0)
            waiting.remove(move)
            started.append(move.server)
            under_way.append(dataclasses.replace(move, placing=True))
            kinds = collections.Counter(each.urgency for each in under_way)
            sources = collections.Counter(e.source for e in under_way if e.source)
            assert len(under_way) <= limits.fleet
            assert kinds[Urgency.EVACUATION] <= limits.evacuations
            assert kinds[Urgency.RESTORE] <= 1
            assert len(under_way) - kinds[Urgency.EVACUATION] <= limits.fleet / 2
            assert max(sources.values(), default=0) <= limits.per_source
        move = under_way.pop(random.randrange(len(under_way)))
        if move.placing:
            under_way.append(dataclasses.replace(move, placing=False))
    assert sorted(started) == everybody


def test_no_member_of_a_group_gains_by_the_priority_of_another():
    ready = [evacuation("high"), evacuation("alone"), drain("drained")]
    priorities = {"high": 3, "alone": 3, "drained": 3, "low": 1}
    groups = dict.fromkeys(("high", "drained", "low", "absent"), "group")
    found = moves.with_group_priority(ready, priorities, groups)
    assert [each.priority for each in found] == [1, 3, 3]
