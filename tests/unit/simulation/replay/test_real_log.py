"""The figures on a public log that has no licence, and so is not in this project."""

import os

import pytest

from nova_uniserver import conf
from nova_uniserver.simulation.replay import errorlog, scoring
from nova_uniserver.simulation.replay.records import Log
from tests.unit.simulation.replay.plain_rule import PlainRule

DAY = 86400


@pytest.fixture(scope="module")
def log() -> Log:
    path = os.environ.get("UNISERVER_HBM_LOG")
    if not path:
        pytest.skip("set UNISERVER_HBM_LOG to the log in docs/operator/replay.rst")
    return errorlog.read(path)


def test_the_default_meets_the_target(log: Log) -> None:
    settings = conf.health.settings(conf.load())
    score = scoring.score(log, lambda: scoring.LifecycleRule(settings))
    assert score.failures == 73
    assert score.caught + score.avoided >= 12
    assert score.flagged_share <= 0.021


def test_trend_with_its_defaults_meets_the_target(log: Log) -> None:
    settings = conf.health.settings(conf.load(), "trend")
    score = scoring.score(log, lambda: scoring.LifecycleRule(settings))
    assert score.failures == 73
    assert score.caught >= 10
    assert score.flagged_share <= 0.025


@pytest.mark.parametrize(
    ("errors", "seconds", "expected"),
    [
        (1, DAY, (7, 140, 0.0082)),
        (10, DAY, (2, 81, 0.0045)),
        (1, 7 * DAY, (9, 69, 0.0236)),
    ],
)
def test_plain_rules_give_the_known_figures(
    log: Log, errors: int, seconds: int, expected: tuple[int, int, float]
) -> None:
    score = scoring.score(log, lambda: PlainRule(errors, seconds))
    assert (score.caught, score.alarms, round(score.flagged_share, 4)) == expected
