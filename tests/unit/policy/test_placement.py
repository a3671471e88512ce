import dataclasses
import itertools

import pytest

from nova_uniserver import conf
from nova_uniserver.cloud import marks
from nova_uniserver.policy import priority
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.placement import Census, HostStatus, Purpose

RULE = conf.placement.settings(conf.load())
HIGH, LOW = Rank(2, high=True), Rank(1, high=False)
EVERY_STATUS = [
    HostStatus(*values, suspect=suspect)
    for *values, suspect in itertools.product(State, Margins, *[(False, True)] * 3)
]
RANKS = priority.PrioritySettings(
    2, 2, {"old": 0}, frozenset({"lb"}), frozenset({"p9"})
)


@pytest.mark.parametrize(
    ("flavor", "spec", "project", "rank"),
    [
        ("any", "3", "p", Rank(3, True)),
        ("any", " 1 ", "p", Rank(1, False)),
        ("old", None, "p", Rank(0, False)),
        ("old", "3", "p", Rank(3, True)),
        ("any", None, "p", Rank(2, True, marked=False)),
        ("any", "low", "p", Rank(2, True, marked=False)),
        ("any", "-1", "p", Rank(2, True, marked=False)),
        ("any", "9", "p", Rank(2, True, marked=False)),
        ("lb", "0", "p", Rank(0, False, exempt=True)),
        ("any", "3", "p9", Rank(3, True, exempt=True)),
    ],
)
def test_rank(flavor, spec, project, rank):
    specs = {} if spec is None else {priority.EXTRA_SPEC: spec}
    assert priority.rank(flavor, specs, project, RANKS) == rank


@pytest.mark.parametrize(
    ("rank", "trouble", "purposes"),
    [
        (HIGH, False, {Purpose.EVACUATION}),
        (HIGH, True, {Purpose.EVACUATION, Purpose.BOOT}),
        (LOW, False, {Purpose.EVACUATION, Purpose.BOOT, Purpose.MOVE}),
        (LOW, True, {Purpose.EVACUATION, Purpose.BOOT, Purpose.MOVE}),
    ],
)
def test_who_may_go_to_each_state(rank, trouble, purposes):
    def admitted(state):
        host = HostStatus(state)
        return {p for p in Purpose if placement.admits(host, rank, p, trouble, RULE)}

    assert admitted(State.RELIABLE) == set(Purpose)
    assert admitted(State.UNRELIABLE) == purposes
    assert admitted(State.UNAVAILABLE) == set()


def test_a_dry_run_host_weighs_and_passes_as_one_that_publishes_nothing():
    for status, rank in itertools.product(EVERY_STATUS, (HIGH, LOW)):
        if status.dry_run:
            assert placement.admits(status, rank, Purpose.DRAIN, False, RULE)
            stock = placement.weight(marks.status({}), rank, RULE)
            assert placement.weight(status, rank, RULE) == stock


@pytest.mark.parametrize(
    ("bad", "hosts", "trouble"), [(0, 0, False), (1, 2, False), (2, 3, True)]
)
def test_trouble_begins_above_the_share(bad, hosts, trouble):
    assert placement.in_trouble(Census(bad, hosts), RULE) is trouble


def test_every_status_survives_the_stats():
    assert [marks.status(marks.stats(each)) for each in EVERY_STATUS] == EVERY_STATUS


def test_stats_of_format_1_stay_readable():
    stored = {
        "uniserver_format": "1",
        "uniserver_state": "unavailable",
        "uniserver_margins": "extended",
        "uniserver_blind": "True",
        "uniserver_dry_run": "False",
    }
    assert marks.status(stored) == HostStatus(State.UNAVAILABLE, Margins.EXTENDED, True)


def test_an_unknown_state_does_not_pass_for_health():
    assert marks.status({"uniserver_state": "dozing"}).state is State.UNRELIABLE


def test_high_priority_takes_any_nominal_host_before_an_extended_one():
    weights = [
        placement.weight(HostStatus(margins=m, blind=b, suspect=s), HIGH, RULE, rack)
        for m in (Margins.NOMINAL, Margins.EXTENDED)
        for s in (False, True)
        for b, rack in ((False, False), (False, True), (True, True))
    ]
    assert weights == sorted(set(weights), reverse=True)
    assert weights[-1] > 0


@pytest.mark.parametrize("rank", [HIGH, LOW])
@pytest.mark.parametrize("high", placement.HighPriorityHosts)
def test_an_unreliable_host_weighs_less_than_any_reliable_one(rank, high):
    rule = dataclasses.replace(RULE, high_priority_hosts=high)

    def weights(state):
        hosts = [s for s in EVERY_STATUS if s.state is state and not s.dry_run]
        return [placement.weight(s, rank, rule, q) for s in hosts for q in (0, 1)]

    assert max(weights(State.UNRELIABLE)) < min(weights(State.RELIABLE))
