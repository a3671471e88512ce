"""The random inputs of one seed, which are the same for every policy.

A host's course follows from its errors and failures, by the services' own lifecycle.
"""

import bisect
import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, Protocol

from nova_uniserver.policy.health import injection, judgement
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.health.model import Health
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.experiment.policies import Insight
from nova_uniserver.simulation.experiment.settings import Settings

#: The cores of a host. Its 40 GB never run out before them.
CORES = 12
#: By priority: a server's cores, which are also its GB, and its share of the requests.
SIZES = (1, 2, 4, 8)
SHARES = (0.4, 0.3, 0.2, 0.1)
PRIORITIES = range(len(SIZES))


class BootRequest(NamedTuple):
    time: float
    priority: int
    lifetime: float


class Change(NamedTuple):
    time: float
    #: None when the host dies.
    state: State | None


#: The changes of one host, which starts Reliable.
Course = Sequence[Change]


class Draws(Protocol):
    @property
    def duration(self) -> float: ...

    @property
    def margins(self) -> Sequence[Margins]:
        """The margins with which each host starts."""

    @property
    def requests(self) -> Sequence[BootRequest]:
        """The requests for new servers, oldest first."""

    def course(self, host: int, insight: Insight) -> Course: ...


def spread_margins(hosts: int, extended_share: float) -> list[Margins]:
    """Return each host's margins, spread evenly so that all racks are alike."""
    counts = [math.floor(n * extended_share + 1e-9) for n in range(hosts + 1)]
    return [
        Margins.EXTENDED if counts[n + 1] > counts[n] else Margins.NOMINAL
        for n in range(hosts)
    ]


def without_states(course: Course) -> Course:
    return [Change(time, state and State.RELIABLE) for time, state in course]


# Most errors come when a host's risk is high already. To save time it then takes them
# in only so often in a bin. Without any, a host that is not Reliable polls once.
_POLLS_PER_BIN = 6


def follow(
    errors: Sequence[float], failures: Sequence[float], end: float, settings: Settings
) -> Iterator[Change]:
    """Yield a host's changes, given the sorted times of its errors and failures."""
    now, current = 0.0, judgement.start(None, 0.0, settings.health)
    for failure in failures:
        if failure >= end:
            break
        current = yield from _run_until(current, errors, now, failure, settings)
        yield Change(failure, None)
        now = failure + settings.assumed.repair_time
        # The model's repair ends Unavailable. The crash still costs a probation.
        if current.state is State.UNAVAILABLE:
            current = dataclasses.replace(current, state=State.UNRELIABLE)
        current = judgement.start(
            current, now, settings.health, rebooted=True, stopped_cleanly=False
        )
        yield Change(now, current.state)
    yield from _run_until(current, errors, now, end, settings)


def _run_until(
    current: Health, errors: Sequence[float], now: float, end: float, settings: Settings
) -> Generator[Change, None, Health]:
    rules, seen = settings.health, bisect.bisect_left(errors, now)
    while True:
        step, due = settings.poll_interval, math.inf
        if current.state is not State.RELIABLE:
            if current.histories and current.probation_ends >= now + rules.probation:
                step = max(step, rules.bin_width / _POLLS_PER_BIN)
            idle = max(
                judgement.stable_until(current, now, rules), now + rules.bin_width
            )
            due = min(idle, current.probation_ends)
        if seen < len(errors):
            due = min(due, max(math.ceil(errors[seen] / step) * step, errors[seen]))
        if (now := due) >= end:
            return current
        before, state = seen, current.state
        seen = bisect.bisect_right(errors, now, seen)
        found = [injection.as_errors(seen - before)]
        current = judgement.observe(current, found, now, rules)
        if current.state is not state:
            yield Change(now, current.state)
