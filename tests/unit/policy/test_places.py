"""How a host judges memory errors by their place, with the default settings."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nova_uniserver import conf
from nova_uniserver.cloud import codec
from nova_uniserver.compute.health.monitor import Monitor
from nova_uniserver.policy.errors import (
    Component,
    Condition,
    ErrorCount,
    Place,
    Severity,
)
from nova_uniserver.policy.health import cells, conditions, judgement, time_gaps
from nova_uniserver.policy.health.model import Health
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.sources.reader import PollResult

HOUR, DAY, PAGE = 3600, 86400, 4096
DEFAULTS = conf.health.settings(conf.load())
NO_RETIRING = dataclasses.replace(DEFAULTS, max_pages=0)


def error(place, count=1, severity=Severity.CORRECTED, part="A1"):
    return ErrorCount(Component.MEMORY, severity, count, part, place)


def states(polls, settings=DEFAULTS, host=None):
    host = host or judgement.start(None, 0, settings)
    for now, *errors in polls:
        yield (host := judgement.observe(host, errors, now, settings))


def after(*arguments, **more):
    return list(states(*arguments, **more))[-1]


def pages(host):
    return {each.address // PAGE for each in host.faults.pages}


@pytest.mark.parametrize("settings", [DEFAULTS, NO_RETIRING])
@pytest.mark.parametrize("place", [Place(address=2**40), Place("0", 7, 9)])
def test_one_cell_with_fifty_errors_a_day_never_drains(settings, place):
    polls = [(n * DAY / 50, error(place)) for n in range(50 * 183)]
    assert {each.state for each in states(polls, settings)} == {State.RELIABLE}


@pytest.mark.parametrize("gap", [0, 10, 180])
@pytest.mark.parametrize(
    ("place", "extent"),
    [
        (lambda n: Place(address=n * 2**20), "cells,"),
        (lambda n: Place(address=n * 64), "cells,"),
        (lambda n: Place("3", 7, n, n * PAGE), "of one row"),
        (lambda n: Place("3", n, 7), "of one column"),
        (lambda n: Place("3", n % 6, n, n * PAGE), "of one bank"),
    ],
    ids=["anywhere", "a page", "a row", "a column", "six rows"],
)
def test_sixty_cells_of_one_dimm_within_three_hours_drain(place, extent, gap):
    host = after([(n * gap, error(place(n))) for n in range(60)])
    assert (host.state, host.cause, host.part) == (State.UNRELIABLE, Cause.RISK, "A1")
    case = judgement.predict(host, Component.MEMORY, 60 * gap, DEFAULTS).case
    assert extent in f"{case},"


@pytest.mark.parametrize("settings", [DEFAULTS, NO_RETIRING])
def test_cells_that_were_found_slowly_drain_when_they_fail_together(settings):
    errors = [error(Place(address=n * PAGE)) for n in range(60)]
    host = after([(n * 3 * DAY, each) for n, each in enumerate(errors)], settings)
    assert host.state is State.RELIABLE
    polls = [(200 * DAY + n * 180, each) for n, each in enumerate(errors)]
    assert after(polls, settings, host).cause is Cause.RISK


@pytest.mark.parametrize("settings", [DEFAULTS, NO_RETIRING])
def test_a_probation_lasts_while_many_cells_go_on_failing(settings):
    errors = [error(Place(address=n * PAGE)) for n in range(20)]
    polls = [(n * 6 * HOUR, *errors) for n in range(20)]
    *failing, quiet = states([*polls, (9 * DAY,)], settings)
    assert {each.state for each in failing} == {State.UNRELIABLE}
    assert quiet.state is State.RELIABLE


def test_a_stuck_cell_does_not_raise_the_risk_of_older_errors():
    stuck = error(Place(address=PAGE), 2)
    strays = [(DAY + n * HOUR, error(None)) for n in range(3)]
    repeats = [(DAY + n * HOUR, stuck) for n in range(3, 12)]
    found = list(states([(0, stuck), *strays, *repeats]))
    risk = judgement.predict(found[-1], Component.MEMORY, DAY + 5 * HOUR, DEFAULTS).risk
    assert risk > DEFAULTS.unreliable_threshold
    assert {each.state for each in found} == {State.RELIABLE}


@given(st.lists(st.tuples(st.integers(1, 9 * HOUR), st.integers(1, 30)), max_size=30))
def test_without_places_the_default_is_trend(steps):
    now = 0
    polls = [(now := now + gap, error(None, count)) for gap, count in steps]
    trend = conf.health.settings(conf.load(), "trend")
    assert list(states(polls)) == list(states(polls, trend))


def test_trend_counts_each_error_of_one_cell():
    trend = conf.health.settings(conf.load(), "trend")
    assert after([(0, error(Place(address=PAGE), 100))], trend).cause is Cause.RISK


def test_a_row_is_retired_instead_of_drained_but_only_where_pages_are_retired():
    polls = [(n * 2 * HOUR, error(Place("0", 5, n, n * PAGE))) for n in range(9)]
    assert [len(pages(each)) for each in states(polls)] == [0, *range(2, 10)]
    assert after(polls).state is State.RELIABLE
    assert after(polls, NO_RETIRING).cause is Cause.RISK


def test_the_same_row_number_in_another_bank_or_part_is_another_row():
    first, second = Place("0", 5, 1, PAGE), Place("1", 5, 1, 2 * PAGE)
    third = error(Place("0", 5, 1, 3 * PAGE), part="B1")
    assert not pages(after([(0, error(first), error(second), third)]))


@pytest.mark.parametrize("severity", [Severity.DEFERRED, Severity.UNCORRECTED])
def test_one_error_beyond_ecc_retires_its_page_and_still_counts(severity):
    host = after([(0, error(Place(address=3 * PAGE + 8), 9, severity))])
    assert (pages(host), host.state) == ({3}, State.UNRELIABLE)


def test_the_page_beyond_the_cap_drains():
    polls = [(n * DAY, error(Place(address=n * PAGE), 2)) for n in range(65)]
    *_, full, over = states(polls)
    assert (len(pages(full)), full.state) == (64, State.RELIABLE)
    assert (pages(over), over.cause, over.part) == (
        pages(full),
        Cause.PAGE_IN_USE,
        "A1",
    )


def test_a_refused_page_drains_for_as_long_as_it_has_errors():
    stuck = error(Place(address=PAGE), 2)
    host = judgement.after_retiring(after([(0, stuck)]), PAGE, "busy", 1, DEFAULTS)
    assert (host.state, host.cause) == (State.UNRELIABLE, Cause.PAGE_IN_USE)
    host = after([(DAY - 1, stuck), (DAY + 2,)], host=host)
    assert host.state is State.UNRELIABLE
    quiet = after([(2 * DAY,)], host=host)
    assert quiet.state is State.RELIABLE
    assert judgement.after_retiring(quiet, PAGE, "busy", 2 * DAY, DEFAULTS) == quiet
    retired = judgement.after_retiring(host, PAGE, "", DAY + 3, DEFAULTS)
    assert after([(2 * DAY, stuck)], host=retired).state is State.RELIABLE


def test_a_part_stays_suspect_until_it_is_replaced_or_reset():
    lost = [
        error(Place(address=n * PAGE), 1, Severity.UNCORRECTED, f"A{n}") for n in (1, 2)
    ]
    host = after([(0, *lost), (400 * DAY,)])
    host = judgement.start(host, 401 * DAY, DEFAULTS, rebooted=True)
    assert host.state is State.RELIABLE
    assert [each.part for each in host.suspect_parts] == ["A1", "A2"]
    host = conditions.observe(host, [], ["A1"], 402 * DAY, DEFAULTS)
    assert ([each.part for each in host.suspect_parts], pages(host)) == (["A2"], {2})
    host = judgement.reset(host, 403 * DAY)
    assert (host.suspect_parts, host.faults) == ((), cells.FaultMap())


@pytest.mark.parametrize(
    ("parts", "serials", "age", "failing"),
    [
        (["A1"], {}, HOUR, []),
        (["DIMM 1"], {}, HOUR, []),
        (["DIMM 1"], {"A1": "aa", "DIMM 1": "aa"}, HOUR, []),
        (["B1"], {"A1": "aa", "B1": "bb"}, HOUR, ["B1"]),
        (["B1", "A1"], {}, HOUR, ["B1"]),
        (["A1"], {}, 90 * DAY, ["A1"]),
    ],
    ids=["own", "other name", "same serial", "other serial", "two DIMMs", "long ago"],
)
def test_a_stuck_cell_explains_only_its_own_threshold(parts, serials, age, failing):
    start = 1.7e9
    held = tuple(
        Condition(Component.MEMORY, "error_threshold", each, True, "") for each in parts
    )
    result = PollResult((), {}, (), False, held, serials=serials)
    host = after([(start, error(Place(address=PAGE), 50))])
    monitor = Monitor(Executor("a", False), host, DEFAULTS, lambda _: result, start, 0)
    for elapsed in (age, age + 30 * DAY):
        monitor.poll(start + elapsed, elapsed)
        shown = [each.part for each in monitor.result.conditions if each.failing]
        assert shown == [each.part for each in monitor.health.failing] == failing
        assert (monitor.health.state is State.UNRELIABLE) == bool(failing)


def test_a_jump_of_the_clock_makes_no_cell_old():
    polls = [(n, error(Place(address=n * PAGE))) for n in range(0, 900, 100)]
    host = time_gaps.shift(after(polls), 9 * DAY)
    last = (9 * DAY + 900, error(Place(address=2**40)))
    assert after([last], host=host).cause is Cause.RISK


def test_the_map_is_bounded_and_is_stored_whole():
    polls = [(n, error(Place("0", n, n, 2**63 + n * PAGE), 2)) for n in range(600)]
    host = after(polls)
    assert (len(host.faults.cells), len(pages(host))) == (cells.MAX_CELLS, 64)
    assert codec.decode(Health, json.loads(codec.encode(host))) == host
