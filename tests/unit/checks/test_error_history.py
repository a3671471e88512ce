from types import SimpleNamespace

import pytest

from nova_uniserver import conf
from nova_uniserver.checks import error_history
from nova_uniserver.policy.errors import (
    Component,
    DatedError,
    ErrorCount,
    Place,
    Severity,
)

RULES, NOW, DAY = conf.health.settings(conf.load()), 1.8e9, 86400


def error(age, cell=None, part="A1", severity=Severity.CORRECTED):
    place = None if cell is None else Place(address=cell * 2**20)
    time = None if age is None else NOW - age
    return DatedError(time, ErrorCount(Component.MEMORY, severity, 1, part, place))


def read(*logs):
    sources = [SimpleNamespace(name="log", history=each.copy) for each in logs]
    return error_history.read(sources, NOW)


def advice(*logs):
    return list(error_history.advice(read(*logs).dated, NOW, RULES))


@pytest.mark.parametrize(
    ("cells", "age", "urgent"), [(1, 0, False), (60, 0, True), (60, 90 * DAY, False)]
)
def test_only_recent_errors_that_spread_are_urgent(cells, age, urgent):
    (found,) = advice([error(age + 170 * n, n % cells) for n in range(60)])
    assert found.urgent is urgent


def test_an_old_storm_has_served_both_of_its_probations():
    storm = [error(90 * DAY + 20 * n) for n in range(2000)]
    assert [each.urgent for each in advice(storm)] == [False]


def test_an_uncorrected_error_is_urgent_at_any_age():
    (found,) = advice([error(900 * DAY, severity=Severity.UNCORRECTED)])
    assert found.urgent


def test_an_error_in_two_logs_counts_once_and_keeps_its_place():
    own = error(DAY, part="slot 2")
    history = read([own, error(130, part="slot 1")], [placed := error(100, 7)])
    assert history.dated == [own, placed]


@pytest.mark.parametrize(("label", "total"), [("A1", 1), ("other", 1), ("A1", 3)])
def test_only_errors_without_a_true_date_are_left_of_the_totals(label, total):
    history = read([error(DAY), error(None), error(-900 * DAY)])
    totals = [ErrorCount(Component.MEMORY, Severity.CORRECTED, total, label)]
    assert sum(e.count for e in error_history.undated(history, totals)) == total - 1
