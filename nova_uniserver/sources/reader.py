"""Reads all of a host's sources at once, and outlives their faults."""

import dataclasses
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from nova_uniserver.compat import threads
from nova_uniserver.conf import plugins
from nova_uniserver.conf.sources import GROUP, SOURCES, SourceSettings
from nova_uniserver.policy.errors import Component, Condition, ErrorCount
from nova_uniserver.sources import deduplication
from nova_uniserver.sources.base import (
    Cursor,
    NothingToRead,
    Reading,
    Source,
    SourceError,
    add_up,
    decode_conditions,
    encode_conditions,
)
from nova_uniserver.sources.hypervisor import HypervisorSource

#: Seconds for which a reading waits for slower ones, which otherwise count later.
GRACE = 0.25
# Kept beside the cursors, since they must move together. Each is by source name.
_ECHOES, _CONDITIONS, _WORKED = "(echoes)", "(conditions)", "(worked)"
_MAX_PART = 200
_USUAL_SOURCE = {
    Component.MEMORY: "edac or rasdaemon",
    Component.CPU: "rasdaemon",
    Component.PCIE: "aer",
    Component.DISK: "smart",
}


def linux_sources(settings: SourceSettings) -> list[Source]:
    return [
        plugins.load(SOURCES, name, f"[{GROUP}] enabled")(settings)
        for name in settings.names
    ]


def host_sources(
    linux: Sequence[Source],
    injector: Sequence[Source] = (),
    hypervisor_call: Callable[[], object] | None = None,
) -> list[Source]:
    """Return all of a host's sources. None of them replaces another."""
    hypervisor = [HypervisorSource(hypervisor_call)] if hypervisor_call else []
    return [*injector, *hypervisor, *linux]


@dataclasses.dataclass(frozen=True)
class Harvest:
    #: New errors: one row for each component, severity and part that has any.
    errors: tuple[ErrorCount, ...]
    #: For the state file, by source name. Equal to the last while nothing happens.
    cursors: Mapping[str, Cursor]
    #: A source that the host has never had, and that nobody has named, is no fault.
    faults: tuple[str, ...]
    #: Nobody watches the memory. Errors and conditions count all the same.
    blind: bool
    #: All that hold now. A source that does not answer keeps its last ones.
    conditions: tuple[Condition, ...] = ()
    #: Each component that nobody watches, with the cause and the remedy in words.
    unwatched: Mapping[Component, str] = dataclasses.field(
        default_factory=dict, compare=False
    )
    #: The parts that a new part has just taken the place of.
    replaced: tuple[str, ...] = ()


class Reader:
    def __init__(
        self,
        sources: Sequence[Source],
        cursors: Mapping[str, Cursor],
        *,
        rebooted: bool,
        timeout: float,
    ) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._feeds = [_Feed(source, cursors, rebooted) for source in sources]
        #: Set whenever a source answers.
        self._answered = threading.Event()
        self._expected: deduplication.Expected = {
            feed.source.name: owed
            for feed in self._feeds
            if feed.cursor is not None
            and (owed := cursors.get(_ECHOES, {}).get(feed.source.name))
        }

    @property
    def cursors(self) -> Mapping[str, Cursor]:
        """Return what the state file must keep, without what a reboot has spoilt."""
        feeds = {feed.source.name: feed for feed in self._feeds}
        shared: dict[str, Cursor] = {
            _ECHOES: self._expected,
            _CONDITIONS: {
                name: encode_conditions(feed.conditions)
                for name, feed in feeds.items()
                if feed.conditions
            },
            _WORKED: {
                name: True for name, f in feeds.items() if f.optional and f.worked
            },
        }
        own = {name: f.cursor for name, f in feeds.items() if f.cursor is not None}
        return own | {key: value for key, value in shared.items() if value}

    def read(self, now: float, *, wait_for_all: bool = False) -> Harvest:
        """Return the errors since the last call. Never raises, and waits one timeout.

        With wait_for_all, it waits for each source for as long as that may take.
        """
        with self._lock:
            late = [feed.collect() for feed in self._feeds]
            # A source that is still at work has had its wait.
            idle = [feed for feed in self._feeds if not feed.busy]
            calls = {feed: feed.start(now, self._answered) for feed in idle}
            self._wait(calls)
            if wait_for_all:
                for feed in self._feeds:
                    feed.join(self._timeout)
            fresh = [feed.collect() for feed in self._feeds]
            reports = {
                feed: readings
                for feed, *answers in zip(self._feeds, late, fresh, strict=True)
                if (readings := list(filter(None, answers)))
            }
            arrived = {
                feed: each
                for feed, each in zip(self._feeds, late, strict=True)
                if each and each.errors
            }
            harvest = self._harvest(self._news(reports, now), arrived)
            every = itertools.chain(*reports.values())
            replaced = tuple(part for each in every for part in each.replaced)
            return dataclasses.replace(harvest, replaced=replaced)

    def forget(self) -> None:
        """Make the next reading of each source a baseline."""
        with self._lock:
            # What has been counted before a repair can still be recorded after it.
            late = {feed.source.name for feed in self._feeds if feed.may_be_late}
            self._expected = {n: e for n, e in self._expected.items() if n in late}
            for feed in self._feeds:
                feed.forget()

    def _wait(self, calls: Mapping["_Feed", "_Call"]) -> None:
        """Wait for the answers. A slow source must not hold up one about the memory.

        First calls are the exception, so that a host's first verdict is complete.
        """
        began = time.monotonic()
        while True:
            self._answered.clear()
            pending = [feed for feed, call in calls.items() if call.answer is None]
            enough = not any(feed.is_new for feed in pending) and any(
                feed.watches(Component.MEMORY, call.answer) and not feed.synthetic
                for feed, call in calls.items()
            )
            limit = min(self._timeout, GRACE) if enough else self._timeout
            left = began + limit - time.monotonic()
            if left <= 0 or not pending:
                return
            self._answered.wait(left)

    def _news(
        self, readings: Mapping["_Feed", Sequence[Reading]], now: float
    ) -> list[ErrorCount]:
        reports = {
            feed: [error for each in readings[feed] for error in each.errors]
            for feed in readings
        }
        earliest = {
            feed.source.name: min(each.earliest for each in readings[feed])
            for feed in readings
            if feed.may_be_late
        }
        # One without a cursor begins with a baseline, and so owes no echo.
        witnesses = {
            feed.source.name: feed
            for feed in self._feeds
            if getattr(feed.source, "overlaps", False)
            and (feed.cursor is not None or feed.source.name in self._expected)
        }
        seen = {name: reports[f] for name, f in witnesses.items() if f in reports}
        news, self._expected = deduplication.sift(
            self._expected, seen, witnesses, now, earliest
        )
        others = (reports[feed] for feed in reports if feed.source.name not in seen)
        return [*news, *itertools.chain(*others)]

    def _harvest(
        self, news: Sequence[ErrorCount], arrived: Mapping["_Feed", Reading]
    ) -> Harvest:
        answers = {feed: feed.standing(self._timeout) for feed in self._feeds}
        faults = [] if self._feeds else ["no source is enabled"]
        for feed, answer in answers.items():
            faults += [_line(feed, cause) for cause in feed.faults(answer) if cause]
        # A source that brings errors late does see them.
        unwatched = _unwatched(answers | dict(arrived))
        return Harvest(
            errors=add_up(news),
            cursors=self.cursors,
            faults=tuple(faults),
            blind=Component.MEMORY in unwatched,
            conditions=tuple(each for f in self._feeds for each in f.conditions),
            unwatched=unwatched,
        )


#: A reading, or why there is none, or None while the source has not answered.
_Answer = Reading | SourceError | None


def _unwatched(answers: Mapping["_Feed", _Answer]) -> dict[Component, str]:
    """Return each component that no source watches, with each source's reason."""
    real = {f: a for f, a in answers.items() if not f.synthetic}
    # With every real source turned off, the injector stands for the hardware.
    answers = real or dict(answers)
    found = {}
    for component in Component:
        if any(feed.watches(component, each) for feed, each in answers.items()):
            continue
        causes = []
        for feed, answer in answers.items():
            if isinstance(answer, Reading):
                if cause := answer.unwatched.get(component):
                    causes.append(_line(feed, cause))
            elif feed.is_for(component):
                causes.append(_line(feed, str(answer or "it has not answered yet")))
        remedy = f"set up {_USUAL_SOURCE[component]}, and see [{GROUP}] enabled"
        why = "; ".join(causes) or f"no source reads them; {remedy}"
        found[component] = f"Nobody watches for {component} errors: {why}"
    return found


def _line(feed: "_Feed", cause: str) -> str:
    return " ".join(f"{feed.source.name}: {cause}".split())


class _Call:
    """One read of a source, in a thread that cannot hold up the service's exit."""

    def __init__(
        self, source: Source, cursor: Cursor | None, now: float, bell: threading.Event
    ) -> None:
        self.answer: _Answer = None
        self.done = threading.Event()
        self.began, self._bell = time.monotonic(), bell
        thread = threading.Thread(
            target=self._run,
            args=(source, cursor, now),
            name=f"uniserver-source-{source.name}",
            daemon=True,
        )
        try:
            thread.start()
        except RuntimeError as error:
            self.answer = SourceError(error)

    def _read(self, source: Source, cursor: Cursor | None, now: float) -> Reading:
        read = functools.partial(source.read, cursor, now)
        blocks = getattr(source, "reads_files", False)
        return threads.in_a_real_thread(read) if blocks else read()

    def _run(self, source: Source, cursor: Cursor | None, now: float) -> None:
        try:
            self.answer = _checked(self._read(source, cursor, now))
        except SourceError as error:
            self.answer = error
        except BaseException as error:  # eventlet's Timeout is no Exception.
            self.answer = SourceError(f"{type(error).__name__}: {error}")
        finally:
            self.done.set()
            self._bell.set()


class _Feed:
    """A source, its cursor, and at most one call to it.

    The cursor moves only as an answer is collected, so a late one loses nothing.
    """

    def __init__(
        self, source: Source, kept: Mapping[str, Cursor], rebooted: bool
    ) -> None:
        self.source, name = source, source.name
        self.cursor = kept.get(name) if source.survives_reboot or not rebooted else None
        self.conditions = decode_conditions(kept.get(_CONDITIONS, {}).get(name, ()))
        self.optional: bool = getattr(source, "optional", False)
        self.synthetic: bool = getattr(source, "synthetic", False)
        self.may_be_late: bool = getattr(source, "may_be_late", False)
        self.worked = name in kept or name in kept.get(_WORKED, {})
        self._call: _Call | None = None
        self._call_is_stale = False
        self._skip_errors = False
        self._last: _Answer = None

    @property
    def busy(self) -> bool:
        return self._call is not None

    @property
    def is_new(self) -> bool:
        """Tell whether nothing is known of the source: no cursor, and no answer."""
        return self.cursor is None and self._last is None

    def is_for(self, component: Component) -> bool:
        return component in getattr(self.source, "components", Component)

    def watches(self, component: Component, answer: _Answer) -> bool:
        """Tell whether this answer shows that the component's errors would be seen."""
        return (
            isinstance(answer, Reading)
            and self.is_for(component)
            and component in answer.watches
            and component not in answer.unwatched
        )

    def faults(self, answer: _Answer) -> Sequence[str]:
        """Return what an operator must be told about this answer."""
        if isinstance(answer, Reading):
            return answer.faults
        lacking = (
            isinstance(answer, NothingToRead) and self.optional and not self.worked
        )
        return [] if answer is None or lacking else [str(answer)]

    def join(self, timeout: float) -> None:
        """Wait until the call has ended or is overdue."""
        if self._call and self._call.answer is None:
            due = self._call.began + getattr(self.source, "timeout", timeout)
            self._call.done.wait(max(0, due - time.monotonic()))

    def standing(self, timeout: float) -> _Answer:
        """Its last answer, unless the next is overdue."""
        timeout = getattr(self.source, "timeout", timeout)
        if self._call and time.monotonic() - self._call.began >= timeout:
            return SourceError(f"no answer within {timeout:g} s")
        return self._last

    def start(self, now: float, bell: threading.Event) -> _Call:
        self._call = _Call(self.source, self.cursor, now, bell)
        self._call_is_stale = False
        return self._call

    def collect(self) -> Reading | None:
        if self._call is None or self._call.answer is None:
            return None
        answer, self._call = self._call.answer, None
        self._last = answer
        if self._call_is_stale:
            return None
        if not isinstance(answer, Reading):
            # A reset is the operator's way to end what a lost source has last said.
            if self._skip_errors:
                self.conditions = ()
            return None
        self.cursor, self.conditions = answer.cursor, tuple(answer.conditions)
        self.worked = True
        if self._skip_errors:
            self._skip_errors = False
            return dataclasses.replace(answer, errors=())
        return answer

    def forget(self) -> None:
        self._call_is_stale = True
        self._skip_errors = True
        self.worked = False
        # Without its cursor the injector would play its file again.
        if not getattr(self.source, "keeps_its_place", False):
            self.cursor = None


def _checked(reading: Reading) -> Reading:
    """A plug-in's mistake must fail here, not in the predictor or the state file."""
    for error in reading.errors:
        if not isinstance(error.count, int) or error.count < 0:
            raise SourceError(f"{error.count!r} is not a count")
    return Reading(
        errors=add_up(
            dataclasses.replace(error, part=str(error.part)[:_MAX_PART])
            for error in reading.errors
            if error.count
        ),
        cursor=json.loads(json.dumps(dict(reading.cursor), allow_nan=False)),
        faults=tuple(str(fault) for fault in reading.faults),
        conditions=[
            dataclasses.replace(each, part=each.part[:_MAX_PART])
            for each in decode_conditions(encode_conditions(reading.conditions))
        ],
        watches=frozenset(map(Component, reading.watches)),
        unwatched={Component(c): str(why) for c, why in reading.unwatched.items()},
        earliest=float(reading.earliest),
        replaced=[str(part)[:_MAX_PART] for part in reading.replaced],
    )
