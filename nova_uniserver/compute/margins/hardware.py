"""Watches the host's sources for new errors while a voltage is tested."""

import dataclasses
import logging
from collections.abc import Iterable

from nova_uniserver import clock
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component
from nova_uniserver.reporting.text import printable
from nova_uniserver.sources import reader
from nova_uniserver.sources.base import Source

LOG = logging.getLogger(__name__)

# These start programs or use the network, so they are read once for each level.
_SLOW = ("smart", "bmc")


class ErrorWatch:
    """Finds the errors that are newer than itself.

    An error that came late would be blamed on a lower voltage, and its own would pass.
    So no source keeps its interval, and each has a reader of its own: a shared reader
    holds an error back while it waits for a duplicate.
    """

    def __init__(self, settings: SourceSettings) -> None:
        self._settings = dataclasses.replace(
            settings,
            smart_interval=0,
            bmc=dataclasses.replace(settings.bmc, interval=0),
        )
        self._readers = {
            each.name: self._reader([each])
            for each in reader.linux_sources(self._settings)
        }
        baseline = self._read(self._readers)
        self._watched = _watched(baseline)
        self._known = {(c.part, c.code) for each in baseline for c in each.conditions}

    def warn_if_blind(self) -> None:
        """Say which errors would go unseen, and why."""
        whole = self._reader(reader.linux_sources(self._settings))
        unwatched = whole.read(clock.now(), wait_for_all=True).unwatched
        for component in (Component.CPU, Component.MEMORY):
            if why := unwatched.get(component):
                LOG.warning(
                    "This host is blind, so a voltage that causes corrected %s errors "
                    "can pass. %s",
                    component,
                    printable(why),
                )

    def glance(self) -> str | None:
        """Describe a new error in the sources that are quick to read."""
        return self._news(self._read(n for n in self._readers if n not in _SLOW))

    def conclude(self) -> str | None:
        """Describe a new error in any source. Raise if one could have been missed."""
        results = self._read(self._readers)
        if news := self._news(results):
            return news
        if lost := self._watched - _watched(results):
            faults = "; ".join(fault for each in results for fault in each.faults)
            raise BadInput(
                f"the host has become blind to {' and '.join(sorted(lost))} errors, so "
                f"this level proves nothing: {printable(faults or 'see assess')}"
            )
        return None

    def _reader(self, sources: list[Source]) -> reader.Reader:
        return reader.Reader(
            sources, {}, rebooted=False, timeout=self._settings.timeout
        )

    def _read(self, names: Iterable[str]) -> list[reader.PollResult]:
        return [self._readers[n].read(clock.now(), wait_for_all=True) for n in names]

    def _news(self, results: list[reader.PollResult]) -> str | None:
        news = [
            f"a new {error.severity} {error.component} error {error.part}".strip()
            for each in results
            for error in each.errors
        ]
        news += [
            f"{condition.part}: {condition.detail}"
            for each in results
            for condition in each.conditions
            if condition.failing and (condition.part, condition.code) not in self._known
        ]
        return f"the hardware reports {news[0]}" if news else None


def _watched(results: list[reader.PollResult]) -> set[Component]:
    return {c for each in results for c in Component if c not in each.unwatched}
