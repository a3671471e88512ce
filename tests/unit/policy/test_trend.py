import dataclasses
import math

import hypothesis
import numpy as np
import pytest
import scipy.stats
from hypothesis import strategies as st

from nova_uniserver.policy.health.predictors import Trend, TrendCase
from nova_uniserver.policy.prediction import Sample, bin_counts

TREND = Trend(
    bins=24, bin_width=3600, window=6, horizon=6, errors_per_failure=100, burst_errors=5
)


@hypothesis.given(
    counts=st.lists(st.integers(0, 3) | st.integers(0, 10**6), min_size=2, max_size=60),
    data=st.data(),
)
def test_the_line_agrees_with_scipy(counts: list[int], data: st.DataObject) -> None:
    window = data.draw(st.integers(1, len(counts) - 1))
    averages = np.convolve(counts, np.ones(window), "valid") / window
    line = scipy.stats.linregress(np.arange(len(averages)), averages)
    ahead = line.intercept + line.slope * (len(averages) + np.arange(6))

    fit = Trend(len(counts), 3600, window, 6, 100, 5).fit(counts)

    assert fit.slope == pytest.approx(line.slope, abs=1e-6)
    assert fit.intercept == pytest.approx(line.intercept, abs=1e-6)
    assert fit.expected_errors == pytest.approx(ahead.clip(0).sum(), abs=1e-6)


@pytest.mark.parametrize(
    ("counts", "case"),
    [
        ([0] * 24, TrendCase.NONE),
        ([0] * 11 + [1, 1] + [0] * 11, TrendCase.OCCASIONAL),
        ([3] * 24, TrendCase.STEADY),
        (list(range(24)), TrendCase.RISING),
        (list(range(24, 0, -1)), TrendCase.FALLING),
    ],
)
def test_each_shape_of_series_is_named(counts: list[int], case: TrendCase) -> None:
    assert TREND.fit(counts).case is case


def test_a_steady_five_an_hour_means_thirty_expected_errors() -> None:
    samples = [Sample(hour * 3600, 5) for hour in range(48)]
    assert TREND.predict(samples, 47 * 3600).risk == pytest.approx(1 - math.exp(-0.3))


def test_a_line_that_falls_below_zero_gives_no_negative_risk() -> None:
    assert TREND.predict([Sample(0, 1000)], 20 * 3600).risk == 0


def test_a_bin_holds_its_end_and_not_its_start() -> None:
    samples = [Sample(70, 1), Sample(71, 2), Sample(90, 4), Sample(100, 8)]
    assert bin_counts(samples, now=100, width=10, bins=3) == [2, 4, 8]


def test_a_sample_ahead_of_the_clock_counts_as_new() -> None:
    assert bin_counts([Sample(500, 1)], now=100, width=10, bins=3) == [0, 0, 1]


def trickle(hour: float, errors: int = 4) -> list[Sample]:
    return [Sample(hour * 3600 + minute * 60, errors) for minute in range(59)]


def test_two_mild_bursts_carry_no_risk_and_a_third_does() -> None:
    two, now = trickle(0) + trickle(5), 7 * 3600
    assert TREND.predict(two, now).risk == 0
    assert TREND.predict(two, now).case is TrendCase.OCCASIONAL
    assert TREND.predict([*two, Sample(now, 1)], now).risk > 0.5


def test_one_intense_minute_makes_a_burst_count() -> None:
    assert TREND.predict([*trickle(0), Sample(3590, 5)], 3600).risk > 0.4


def test_a_burst_that_is_forgotten_does_not_count() -> None:
    samples = [Sample(0, 100), *trickle(30), *trickle(35)]
    assert TREND.predict(samples, 36 * 3600).risk == 0


def test_with_burst_errors_at_0_every_burst_counts() -> None:
    strict = dataclasses.replace(TREND, burst_errors=0)
    assert strict.predict(trickle(0), 3600).risk > 0.4
