"""Draws the report's three figures, and the sweeps."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nova_uniserver.simulation.experiment import policies
from nova_uniserver.simulation.experiment.draws import PRIORITIES
from nova_uniserver.simulation.experiment.results import Result
from nova_uniserver.simulation.experiment.sweeps import Point
from nova_uniserver.simulation.experiment.trial import FleetSample

_HOUR, _DAY = 3600, 86400
_COLOURS = {
    policy.name: f"C{number}"
    for number, policy in enumerate(policies.OF_THE_REPORT + policies.OURS)
}
_LABELS = {
    "high_killed": "High-priority servers killed",
    "high_downtime_h": "High-priority downtime (server hours)",
    "energy": "CPU dynamic energy, over all nominal",
    "unserved_2": "Unserved at priority 2 (share of requests)",
    "unserved_3": "Unserved at priority 3 (share of requests)",
    "announced_share": "Share of failures that are announced",
    "extended_share": "Share of hosts at extended margins",
    "detection_time": "Seconds from a failure to its fence",
}

Swept = Sequence[tuple[Point, Sequence[Result]]]


def of_the_report(results: Sequence[Result]) -> Iterator[tuple[str, Figure]]:
    """Yield the report's figures, each with a name for its file."""
    yield "active", _active(results)
    yield "lost", _lost(results)
    yield "nominal", _nominal(results)


def sweep(swept: Swept, figures: Sequence[str]) -> Figure:
    """Draw a sweep: as lines, or as bars for two values or several settings."""
    points = [point for point, _ in swept]
    several = len({point.setting for point in points}) > 1
    figure = _figure(5 * len(figures) + 1, 7 if several else 4)
    row = figure.subplots(1, len(figures), sharey=several, squeeze=False)[0]
    for axes, name in zip(row, figures, strict=True):
        if several or len(points) == 2:
            _sweep_bars(axes, swept, name)
        else:
            _sweep_lines(axes, swept, name)
    if several or len(points) == 2:
        for axes in row[:1] if several else row:
            axes.invert_yaxis()
    return _with_legend(figure)


def _active(results: Sequence[Result]) -> Figure:
    figure = _figure(9, 6)
    grid = figure.subplots(2, 2, sharex=True)
    for priority, axes in zip(PRIORITIES, grid.flat, strict=True):
        _over_time(axes, results, lambda each, n=priority: each.running[n])  # type: ignore[misc]
        axes.set(title=f"Priority {priority}", ylabel="Running servers")
    for axes in grid[0]:
        axes.set_xlabel("")
    return _with_legend(figure)


def _lost(results: Sequence[Result]) -> Figure:
    figure, width = _figure(9, 4), 0.8 / len(results)
    titles = {"killed": "Killed by a failure", "rejected": "Rejected"}
    for axes, name in zip(figure.subplots(1, 2), titles, strict=True):
        for number, result in enumerate(results):
            found = [result[f"{name}_{priority}"] for priority in PRIORITIES]
            axes.bar(
                [priority - 0.4 + (number + 0.5) * width for priority in PRIORITIES],
                [each.mean for each in found],
                width,
                yerr=[each.margin or 0 for each in found],
                **_style(result),
            )
        axes.set(title=titles[name], xlabel="Priority", ylabel="Share of all requests")
        axes.set(xticks=PRIORITIES, ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure)


def _nominal(results: Sequence[Result]) -> Figure:
    figure = _figure(7, 4)
    axes = figure.subplots()
    _over_time(axes, results, lambda each: each.nominal_share)
    axes.set(ylabel="Hosts at nominal margins", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure)


def _over_time(
    axes: Any, results: Sequence[Result], value: Callable[[FleetSample], float]
) -> None:
    times = [each.time for each in results[0].outcomes[0].snapshots]
    unit, name = (_DAY, "Days") if times[-1] > 2 * _DAY else (_HOUR, "Hours")
    for number, result in enumerate(results):
        moments = zip(*(each.snapshots for each in result.outcomes), strict=True)
        axes.plot(
            [time / unit for time in times],
            [statistics.fmean(map(value, moment)) for moment in moments],
            # So that equal lines do not hide each other.
            ("-", "--", ":")[number % 3],
            **_style(result),
        )
    axes.set(xlabel=name, ylim=(0, None))
    axes.grid(alpha=0.3)


def _sweep_lines(axes: Any, swept: Swept, name: str) -> None:
    for results in zip(*(results for _, results in swept), strict=True):
        found = [each[name] for each in results]
        axes.errorbar(
            [point.value for point, _ in swept],
            [each.mean for each in found],
            [each.margin or 0 for each in found],
            marker="o",
            capsize=3,
            **_style(results[0]),
        )
    axes.set(xlabel=_LABELS[swept[0][0].setting], ylabel=_LABELS[name], ylim=(0, None))
    axes.grid(alpha=0.3)


def _sweep_bars(axes: Any, swept: Swept, name: str) -> None:
    rows, height = range(len(swept)), 0.8 / len(swept[0][1])
    for number, results in enumerate(zip(*(each for _, each in swept), strict=True)):
        found = [each[name] for each in results]
        axes.barh(
            [row - 0.4 + (number + 0.5) * height for row in rows],
            [each.mean for each in found],
            height,
            xerr=[each.margin or 0 for each in found],
            **_style(results[0]),
        )
    axes.set_yticks(rows, [f"{each.setting} = {each.value:g}" for each, _ in swept])
    axes.set(xlabel=_LABELS[name], xlim=(0, None))


def _figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def _style(result: Result) -> dict[str, str]:
    return {"label": result.policy, "color": _COLOURS[result.policy]}


def _with_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels))
    return figure
