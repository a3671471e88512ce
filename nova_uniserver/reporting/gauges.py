"""Holds the values of the gauges for what lasts, until Prometheus scrapes them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nova_uniserver import clock


class Gauge(NamedTuple):
    #: Without the prefix "uniserver_".
    name: str
    text: str
    labels: Sequence[str]
    #: By the values of the labels.
    values: Mapping[tuple[str, ...], float]

    @classmethod
    def single(cls, name: str, text: str, value: float) -> "Gauge":
        return cls(name, text, (), {(): value})


class GaugeStore:
    """Each group of gauges is written by one thread, and replaced as a whole.

    A group that is not renewed in time keeps its values, and is marked as stale. If
    it were dropped, its alerts would end although nothing has been fixed.
    """

    def __init__(self) -> None:
        self._groups: dict[str, tuple[Sequence[Gauge], float]] = {}

    def expect(self, group: str) -> None:
        """Show a group as stale until it is first published."""
        self._groups.setdefault(group, ((), -math.inf))

    def publish(self, group: str, gauges: Iterable[Gauge], lifetime: float) -> None:
        """Replace a group. One with an infinite lifetime is not in gauges_stale."""
        self._groups[group] = list(gauges), clock.monotonic() + lifetime

    def withdraw(self, group: str) -> None:
        self._groups.pop(group, None)

    def read(self) -> list[Gauge]:
        groups, now = self._groups.copy(), clock.monotonic()
        stale = Gauge(
            "gauges_stale",
            "1 while the group's values are missing or outdated.",
            ["group"],
            {
                (name,): now > expires
                for name, (_, expires) in groups.items()
                if expires < math.inf
            },
        )
        return [*(g for gauges, _ in groups.values() for g in gauges), stale]
