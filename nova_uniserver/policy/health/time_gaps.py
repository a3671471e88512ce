"""Keeps clock jumps, and time in which a host was off, from changing its health.

A health holds times of the wall clock, but only the monotonic clock says how much time
has passed. Whenever the wall clock jumps, all of the health's times jump with it.
"""

import dataclasses

from nova_uniserver.policy.health.cells import FaultMap
from nova_uniserver.policy.health.history import ErrorHistory
from nova_uniserver.policy.health.judgement import has_active_cells
from nova_uniserver.policy.health.model import Health, HealthSettings
from nova_uniserver.policy.prediction import Sample

#: A clock that is before this, in 2001, is not followed: older times would be negative.
EARLIEST = 1e9
#: Seconds by which the two clocks may differ, since they are not read at one instant.
TOLERANCE = 5.0


def follow(expected: float, wall: float) -> float:
    """Return the time to use, given the one that the monotonic clock implies."""
    return wall if wall >= EARLIEST and abs(wall - expected) > TOLERANCE else expected


def shift(health: Health, seconds: float) -> Health:
    """Move the probation's end and the errors' times, but not the state's beginning."""

    def moved(samples: tuple[Sample, ...]) -> tuple[Sample, ...]:
        return tuple(Sample(_moved(time, seconds), n) for time, n in samples)

    histories = {
        component: ErrorHistory(
            moved(history.samples),
            _moved_if_any(history.first_uncorrected, seconds),
            {part: moved(samples) for part, samples in history.parts.items()},
        )
        for component, history in health.histories.items()
    }
    ends = health.probation_ends and _moved(health.probation_ends, seconds)
    cells = (e._replace(last=_moved(e.last, seconds)) for e in health.faults.cells)
    faults = FaultMap(tuple(cells), health.faults.pages)
    return dataclasses.replace(
        health, histories=histories, probation_ends=ends, faults=faults
    )


def resume(
    health: Health, watched_until: float, now: float, settings: HealthSettings
) -> Health:
    """Return the saved health as if no time had passed while the service was down.

    The pause still counts as time between a first and a second uncorrected error.
    """
    health = shift(health, now - watched_until)
    pause = min(max(now - watched_until, 0), settings.bin_width)
    return health.with_histories(
        {
            component: dataclasses.replace(
                history,
                first_uncorrected=_moved_if_any(history.first_uncorrected, -pause),
            )
            for component, history in health.histories.items()
        }
    )


def latest(health: Health, settings: HealthSettings) -> float:
    """Return the latest time at which this health shows that its host was watched."""
    times = (time for each in health.histories.values() for time, _ in each.samples)
    return max(health.since, health.probation_ends - settings.longest_probation, *times)


def is_ageing(health: Health, now: float, settings: HealthSettings) -> bool:
    """Return whether time alone still changes the health, after now."""
    if health.on_probation or has_active_cells(health, now, settings):
        return True
    return any(
        history.samples and now - history.samples[-1].time < settings.memory
        for history in health.histories.values()
    )


def _moved(time: float, seconds: float) -> float:
    return max(0.0, time + seconds)


def _moved_if_any(time: float | None, seconds: float) -> float | None:
    return None if time is None else _moved(time, seconds)
