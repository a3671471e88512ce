"""Draws what a replay shows."""

import dataclasses
import datetime
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib import dates
from matplotlib.figure import Figure

from nova_uniserver.policy.errors import Severity
from nova_uniserver.policy.health.model import HealthSettings
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting.text import printable
from nova_uniserver.simulation.replay import scoring
from nova_uniserver.simulation.replay.records import Entry, Log
from nova_uniserver.simulation.replay.scoring import Score

#: By which the errors that reach unreliable_threshold are multiplied.
FACTORS = (1 / 16, 1 / 4, 1 / 2, 1, 2, 8, 64)
_MARKS = {
    Severity.CORRECTED: (".", "grey"),
    Severity.DEFERRED: ("^", "darkorange"),
    Severity.UNCORRECTED: ("x", "red"),
}

Settings = Mapping[str, HealthSettings]


def trade_off(
    log: Log,
    settings: Settings,
    scores: Mapping[str, Score],
    say: Callable[[str], None],
) -> Figure:
    """Draw catches against flagged time. scores are for the unscaled settings."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for name, own in settings.items():
        curve = []
        for factor in FACTORS:
            say(f"{name}: trying {factor:g} times its threshold")
            rule = functools.partial(scoring.LifecycleRule, scaled(own, factor))
            curve.append(scores[name] if factor == 1 else scoring.score(log, rule))
        shares = [100 * each.flagged_share for each in curve]
        (drawn,) = axes.plot(
            shares, [s.caught for s in curve], ".-", label=name, alpha=0.8
        )
        here = 100 * scores[name].flagged_share, scores[name].caught
        axes.plot(*here, "o", markersize=12, fillstyle="none", color=drawn.get_color())
    failures = next(iter(scores.values())).failures
    axes.set(
        title="As unreliable_threshold varies; the rings mark the settings in force",
        xlabel="Share of host time flagged (%)",
        ylabel=f"Failures caught, of {failures}",
        ylim=(0, None),
    )
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def scaled(settings: HealthSettings, factor: float) -> HealthSettings:
    """Return settings under which Unreliable takes this many times the errors."""
    threshold = 1 - (1 - settings.unreliable_threshold) ** factor
    return dataclasses.replace(
        settings,
        unreliable_threshold=threshold,
        unavailable_threshold=max(threshold, settings.unavailable_threshold),
    )


def timeline(log: Log, host: str, settings: Settings) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    errors, risks, states = figure.subplots(3, sharex=True)
    # A dollar sign would begin a formula.
    figure.suptitle(printable(host), parse_math=False)
    _draw_errors(errors, log[host])
    for row, (name, own) in enumerate(settings.items()):
        points = scoring.timeline(log, host, scoring.LifecycleRule(own))
        when = [_date(each.time) for each in points]
        risks.step(when, [each.risk for each in points], where="post", label=name, lw=1)
        # A little apart, so that equal states do not hide each other.
        apart = 0.06 * (row - (len(settings) - 1) / 2)
        levels = [list(State).index(each.state) + apart for each in points]
        states.step(when, levels, where="post")
    for threshold in (own.unreliable_threshold, own.unavailable_threshold):
        risks.axhline(threshold, color="black", linestyle=":", lw=1)
    floor = 10 ** math.floor(math.log10(own.unreliable_threshold) - 1)
    risks.set_yscale("symlog", linthresh=floor)
    risks.set(ylabel="Risk, and the thresholds", ylim=(0, 1.5))
    risks.legend(loc="upper left", bbox_to_anchor=(1, 1))
    states.set_yticks(range(len(State)), [each.title() for each in State])
    states.set(ylim=(-0.3, len(State) - 0.7), xlabel="UTC")
    states.xaxis.set_major_formatter(
        dates.ConciseDateFormatter(states.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
    )
    return figure


def _draw_errors(axes: Any, entries: Sequence[Entry]) -> None:
    for severity, (marker, colour) in _MARKS.items():
        seen = [
            (_date(time), error.count)
            for time, errors in entries
            for error in errors
            if error.severity is severity and error.count
        ]
        if seen:
            axes.plot(*zip(*seen, strict=True), marker, color=colour, label=severity)
    axes.set_yscale("symlog", linthresh=1)
    axes.set(ylabel="Errors", ylim=(0, 2 * axes.get_ylim()[1]))
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _date(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC)
