import dataclasses
import functools
import random
import statistics
from collections.abc import Callable, Sequence

import pytest

from nova_uniserver import conf
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.prediction import Prediction, Sample
from nova_uniserver.simulation.replay.records import Entry, Log
from nova_uniserver.simulation.replay.scoring import (
    LifecycleRule,
    ReplayVerdict,
    Score,
    score,
)
from tests.unit.simulation.replay.plain_rule import PlainRule

HOUR, DAY = 3600, 86400
DEFAULTS = conf.health.settings(conf.load())

Flags = Callable[[list[Entry], range], list[bool]]


class Pessimist:
    """A predictor that is content only while errors come."""

    memory = 2 * HOUR

    def predict(self, samples: Sequence[Sample], now: float) -> Prediction:
        return Prediction(0.0 if len(samples) == 1 else 0.5, "contrary")


SETTINGS = {
    "defaults": DEFAULTS,
    "short probations": dataclasses.replace(
        DEFAULTS, probation=1000, uncorrected_probation=5 * HOUR + 1
    ),
    "long probation": dataclasses.replace(
        DEFAULTS, probation=3 * DAY, uncorrected_probation=HOUR
    ),
    "risk without errors": dataclasses.replace(
        DEFAULTS, predictor=Pessimist(), probation=HOUR, uncorrected_probation=DAY
    ),
}


def entry(time: float, severity: str = "corrected", count: int = 1) -> Entry:
    return time, (ErrorCount(Component.MEMORY, Severity(severity), count),)


def generated_log(seed: int) -> Log:
    """Bursts, storms and long silences, on the ticks for even seeds."""
    rng = random.Random(seed)
    step = 1 if seed % 2 else 600
    log: Log = {}
    for host in "ab":
        time, log[host] = 1_700_000_400, []
        for _ in range(25):
            (gap,) = rng.choices([900, HOUR, DAY, 10 * DAY], [6, 12, 5, 2])
            time += step * rng.randint(1, gap // step)
            (severity,) = rng.choices(list(Severity), [6, 2, 1])
            log[host].append(entry(time, severity, rng.choice([1, 1, 2, 6, 900])))
    return log


def total(entries: list[Entry], severity: Severity, start: float, end: float) -> int:
    return sum(
        error.count
        for time, errors in entries
        if start < time <= end
        for error in errors
        if error.severity is severity
    )


def naive_score(log: Log, flags_of: Flags) -> Score:
    """The scoring rule, word for word, at every tick."""
    times = [int(time) for entries in log.values() for time, _ in entries]
    ticks = range(min(times), max(times) + 1, 600)
    failures = alarms = flagged = 0
    leads = []
    for entries in log.values():
        flags = flags_of(entries, ticks)
        starts = [
            tick
            for tick, before, flag in zip(ticks, [False, *flags], flags, strict=False)
            if flag and not before
        ]
        alarms += len(starts)
        flagged += sum(flags)
        bad = [t for t, errors in entries if errors[0].severity == "uncorrected"]
        for time in bad:
            if any(time - DAY <= other < time for other in bad):
                continue
            failures += 1
            earlier = flags[: sum(tick < time for tick in ticks)]
            if earlier and earlier[-1]:
                leads.append(time - max(start for start in starts if start < time))
    lead = statistics.median(leads) if leads else None
    return Score(failures, len(leads), alarms, flagged / (len(ticks) * len(log)), lead)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", SETTINGS)
def test_skipping_ticks_scores_a_host_as_polling_at_each_does(
    name: str, seed: int
) -> None:
    settings, log = SETTINGS[name], generated_log(seed)

    def poll_always(entries: list[Entry], ticks: range) -> list[bool]:
        host, flags = judgement.start(None, ticks[0], settings), []
        for now in ticks:
            news = [e for t, errors in entries if now - 600 < t <= now for e in errors]
            host = judgement.observe(host, news, now, settings)
            flags.append(host.state is not State.RELIABLE)
        return flags

    expected = naive_score(log, poll_always)
    # Each failure but the first of its host follows an uncorrected error.
    failed = sum(total(e, Severity.UNCORRECTED, 0, 2**40) > 0 for e in log.values())
    expected = dataclasses.replace(expected, on_suspect=expected.failures - failed)
    assert expected.alarms
    assert score(log, functools.partial(LifecycleRule, settings)) == expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("errors", "seconds"), [(1, DAY), (10, DAY), (2, 1000)])
def test_skipping_ticks_scores_a_plain_rule_as_counting_at_each_does(
    errors: int, seconds: int, seed: int
) -> None:
    log = generated_log(seed)

    def count_always(entries: list[Entry], ticks: range) -> list[bool]:
        return [
            total(entries, Severity.CORRECTED, now - seconds, now) >= errors
            for now in ticks
        ]

    expected = naive_score(log, count_always)
    assert expected.alarms
    assert score(log, functools.partial(PlainRule, errors, seconds)) == expected


def test_a_log_small_enough_to_score_in_the_head() -> None:
    log = {
        "warned": [entry(600), entry(2400, "uncorrected")],
        "surprised": [entry(0, "uncorrected"), entry(5400)],
    }
    assert score(log, lambda: PlainRule(1, HOUR)) == Score(
        failures=2, caught=1, alarms=2, flagged_share=(6 + 1) / 20, median_lead=1800
    )


@pytest.mark.parametrize(("gap", "failures"), [(DAY, 1), (DAY + 1, 2)])
def test_uncorrected_errors_up_to_a_day_apart_are_one_failure(
    gap: int, failures: int
) -> None:
    log = {"a": [entry(0, "uncorrected"), entry(gap, "uncorrected")]}
    assert score(log, lambda: LifecycleRule(DEFAULTS)).failures == failures


def test_a_failure_does_not_catch_itself() -> None:
    log = {"a": [entry(0), entry(DAY, "uncorrected")]}
    result = score(log, lambda: LifecycleRule(DEFAULTS))
    assert (result.caught, result.alarms, result.median_lead) == (0, 1, None)


def test_centuries_of_silence_and_a_year_of_probation_take_few_polls() -> None:
    polls = []

    class Counting(LifecycleRule):
        def poll(self, entries: Sequence[Entry], now: float) -> ReplayVerdict:
            polls.append(now)
            return super().poll(entries, now)

    settings = dataclasses.replace(DEFAULTS, probation=365 * DAY)
    log = {"a": [entry(0, count=100), entry(500 * 365 * DAY)]}
    assert score(log, lambda: Counting(settings)).alarms == 1
    assert len(polls) < 2 * DAY / 600
