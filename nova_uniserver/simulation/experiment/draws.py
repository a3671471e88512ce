"""The random inputs of one seed, which are the same for every policy."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.simulation.experiment.policies import Insight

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
