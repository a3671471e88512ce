"""UniServer's search for a chip's extended voltages, and their validation.

At each frequency the voltage falls step by step until the first abnormality. The level
before it is the extended voltage.
"""

import dataclasses
import math
from typing import NamedTuple

#: The default floor, as a share of the nominal voltage. The lowest extended voltage
#: that UniServer found is 78% of its nominal one.
FLOOR_SHARE = 0.75


class Level(NamedTuple):
    mhz: int
    mv: int


@dataclasses.dataclass(frozen=True)
class Point:
    """A frequency, and what is known of its voltages."""

    mhz: int
    nominal_mv: int
    #: The lowest voltage that has passed.
    extended_mv: int | None = None
    #: Whether the step below it has failed.
    limit_found: bool = False
    #: The time at extended_mv under random workloads, without a failure.
    validated_s: float = 0

    @property
    def nominal(self) -> Level:
        return Level(self.mhz, self.nominal_mv)


@dataclasses.dataclass(frozen=True)
class Progress:
    points: tuple[Point, ...]
    step: int
    #: Seconds for each workload at each level.
    duration: float
    #: Digests, because a command can hold a password.
    set_command: str
    workloads: str
    floor: int | None = None
    #: The level under test. If a new run finds one, the last run has died there.
    testing: Level | None = None

    def point(self, mhz: int) -> Point:
        return next(each for each in self.points if each.mhz == mhz)


def is_consistent(progress: Progress) -> bool:
    """Return whether a search can have led to this progress."""
    nominal = {each.mhz: each.nominal_mv for each in progress.points}
    levels = [(p.mhz, p.extended_mv) for p in progress.points if p.extended_mv]
    if testing := progress.testing:
        if testing.mhz not in nominal:
            return False
        point = progress.point(testing.mhz)
        passed = point.extended_mv or point.nominal_mv
        if testing.mv not in (passed, passed - progress.step):
            return False
    return (
        0 < len(nominal) == len(progress.points)
        and progress.step > 0
        and progress.duration > 0
        and all(each.extended_mv for each in progress.points if each.limit_found)
        and all(mv in range(nominal[mhz], 0, -progress.step) for mhz, mv in levels)
    )


def floor(progress: Progress, point: Point) -> int:
    return progress.floor or math.ceil(point.nominal_mv * FLOOR_SHARE)


def levels_left(progress: Progress, point: Point) -> list[Level]:
    """Return the levels that the search may still test at this point, in order."""
    if point.limit_found:
        return []
    first = point.extended_mv - progress.step if point.extended_mv else point.nominal_mv
    voltages = range(first, floor(progress, point) - 1, -progress.step)
    return [Level(point.mhz, mv) for mv in voltages]


def passed(progress: Progress, level: Level) -> Progress:
    point = progress.point(level.mhz)
    return _with(progress, Point(point.mhz, point.nominal_mv, level.mv))


def failed(progress: Progress, level: Level) -> Progress:
    """Make the level above the extended one, with no time validated.

    A failure at the nominal voltage says nothing about margins, and sets no limit.
    """
    point = progress.point(level.mhz)
    if level == point.nominal:
        return _with(progress, dataclasses.replace(point, validated_s=0))
    above = level.mv + progress.step
    return _with(progress, Point(point.mhz, point.nominal_mv, above, limit_found=True))


def validated(progress: Progress, level: Level, seconds: float) -> Progress:
    point = progress.point(level.mhz)
    total = round(point.validated_s + seconds, 6)
    return _with(progress, dataclasses.replace(point, validated_s=total))


def validation_left(progress: Progress, goal: float) -> dict[Level, float]:
    """Return the seconds that each extended level lacks of its share of the goal."""
    share = round(goal / len(progress.points), 6)
    return {
        Level(each.mhz, each.extended_mv): share - each.validated_s
        for each in progress.points
        if each.extended_mv and each.validated_s < share
    }


def time_validated(progress: Progress) -> float:
    """Return the host's time validated, which is its pessimistic time to failure.

    The host may run at any frequency, so each counts only as long as the least tested.
    """
    if progress.testing:
        progress = failed(progress, progress.testing)
    return len(progress.points) * min(each.validated_s for each in progress.points)


def _with(progress: Progress, point: Point) -> Progress:
    points = tuple(point if p.mhz == point.mhz else p for p in progress.points)
    return dataclasses.replace(progress, points=points, testing=None)
