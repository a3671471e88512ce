"""Reads all of a host's sources at once. A fault in one does not stop the others."""

import dataclasses
import functools
import itertools
import json
import reprlib
import threading
from collections.abc import Callable, Mapping, Sequence

from nova_uniserver import clock
from nova_uniserver.compat import threads
from nova_uniserver.conf import plugins
from nova_uniserver.conf.sources import GROUP, SOURCES, SourceSettings
from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Place
from nova_uniserver.sources import deduplication, places
from nova_uniserver.sources.base import (
    Cursor,
    Incomplete,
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
_EXPECTED, _CONDITIONS, _WORKED = "(echoes)", "(conditions)", "(worked)"
_WAITING = "(waiting)"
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


def totals(
    sources: Sequence[Source],
) -> tuple[list[tuple[str, ErrorCount]], dict[str, SourceError]]:
    """Return all counted errors with their sources' names, and each source's failure.

    What overlapping sources have both seen appears once. Places are left out.
    """
    shared, rows, failures = {}, [], {}
    for source in sources:
        try:
            found = source.totals()
        except SourceError as error:
            failures[source.name] = error
            found = error.totals if isinstance(error, Incomplete) else ()
        found = add_up(dataclasses.replace(each, place=None) for each in found)
        if getattr(source, "overlaps", False):
            shared[source.name] = found
        else:
            rows += [(source.name, each) for each in found]
    return deduplication.fullest(shared) + rows, failures


@dataclasses.dataclass(frozen=True)
class PollResult:
    """What one poll of all sources has found."""

    #: New errors: one row for each component, severity, part and place.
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
    #: What the sources have newly logged that can end a host.
    crash_causes: tuple[str, ...] = ()
    #: The sources that could explain a crash, and have brought no reading this time.
    unanswered: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    serials: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Reader:
    """Polls each source in a thread of its own, and combines their readings."""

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
        self._pollers = [_Poller(s, cursors, rebooted, timeout) for s in sources]
        #: Set whenever a source answers.
        self._answered = threading.Event()
        self._expected: deduplication.Expected = {
            poller.name: expected
            for poller in self._pollers
            if poller.cursor is not None
            and (expected := cursors.get(_EXPECTED, {}).get(poller.name))
        }
        self._waiting: deduplication.Waiting = cursors.get(_WAITING, {}).get("rows", ())

    @property
    def cursors(self) -> Mapping[str, Cursor]:
        """Return what the state file must keep, without what a reboot has spoilt."""
        pollers = self._pollers
        shared: dict[str, Cursor] = {
            _EXPECTED: self._expected,
            _WAITING: {"rows": self._waiting} if self._waiting else {},
            _CONDITIONS: {
                p.name: encode_conditions(p.conditions) for p in pollers if p.conditions
            },
            _WORKED: {p.name: True for p in pollers if p.optional and p.worked},
        }
        own = {p.name: p.cursor for p in pollers if p.cursor is not None}
        return own | {key: value for key, value in shared.items() if value}

    def read(self, now: float, *, wait_for_all: bool = False) -> PollResult:
        """Return the errors since the last call. Never raises, and waits one timeout.

        With wait_for_all, it waits for each source for as long as that may take. Only
        one thread may poll.
        """
        with self._lock:
            late = {poller: poller.collect() for poller in self._pollers}
            # A source that is still at work has had its wait.
            idle = [poller for poller in self._pollers if not poller.call]
            calls = {poller: poller.start(now, self._answered) for poller in idle}
        self._wait(calls)
        if wait_for_all:
            for poller in self._pollers:
                poller.join()
        with self._lock:
            reports = {
                poller: readings
                for poller, earlier in late.items()
                if (readings := list(filter(None, (earlier, poller.collect()))))
            }
            answers = {poller: poller.current_answer() for poller in self._pollers}
            faults = [] if self._pollers else ["no source is enabled"]
            for poller, answer in answers.items():
                faults += [poller.line(why) for why in poller.faults(answer) if why]
            # A source that brings errors late does see them.
            arrived = {poller: r for poller, r in late.items() if r and r.errors}
            unwatched = _unwatched(answers | dict(arrived))
            every = list(itertools.chain(*reports.values()))
            return PollResult(
                errors=add_up(self._new_errors(reports, answers, now)),
                cursors=self.cursors,
                faults=tuple(faults),
                blind=Component.MEMORY in unwatched,
                conditions=tuple(c for each in self._pollers for c in each.conditions),
                unwatched=unwatched,
                serials={k: v for p in self._pollers for k, v in p.serials.items()},
                replaced=tuple(part for each in every for part in each.replaced),
                crash_causes=tuple(why for each in every for why in each.crash_causes),
                unanswered=tuple(
                    poller.name
                    for poller, answer in answers.items()
                    if poller not in reports and poller.owes_its_log(answer)
                ),
            )

    def reset_baselines(self) -> None:
        """Make the next reading of each source a baseline."""
        with self._lock:
            # What has been counted before a repair can still be recorded after it.
            late = {poller.name for poller in self._pollers if poller.may_be_late}
            self._expected = {n: e for n, e in self._expected.items() if n in late}
            self._waiting = ()
            for poller in self._pollers:
                poller.reset_baselines()

    def _wait(self, calls: Mapping["_Poller", "_Call"]) -> None:
        """Wait for the answers. A slow source must not hold up one about the memory.

        First calls are the exception, so that a host's first verdict is complete. And
        while no source has an error, nothing is gained by leaving out one with places.
        """
        began = clock.monotonic()
        while True:
            self._answered.clear()
            pending = [poller for poller, call in calls.items() if call.answer is None]
            enough = not any(poller.is_new for poller in pending) and any(
                poller.watches(Component.MEMORY, call.answer) and not poller.synthetic
                for poller, call in calls.items()
            )
            if any(poller.knows_places for poller in pending):
                answers = (call.answer for call in calls.values())
                enough &= any(isinstance(a, Reading) and a.errors for a in answers)
            limit = min(self._timeout, GRACE) if enough else self._timeout
            left = began + limit - clock.monotonic()
            if left <= 0 or not pending:
                return
            self._answered.wait(left)

    def _new_errors(
        self,
        readings: Mapping["_Poller", Sequence[Reading]],
        current: Mapping["_Poller", "_Answer"],
        now: float,
    ) -> list[ErrorCount]:
        reports = {
            poller.name: [error for each in answers for error in each.errors]
            for poller, answers in readings.items()
        }
        earliest = {
            poller.name: min(each.earliest for each in answers)
            for poller, answers in readings.items()
            if poller.may_be_late
        }
        # One without a cursor begins with a baseline, so no duplicate will come.
        overlapping = [
            poller.name
            for poller in self._pollers
            if getattr(poller.source, "overlaps", False)
            and (poller.cursor is not None or poller.name in self._expected)
        ]
        seen = {name: reports.pop(name) for name in overlapping if name in reports}
        patience = {
            poller.name: deduplication.WINDOW
            for poller, answer in current.items()
            if poller.name in overlapping
            and poller.knows_places
            and (answer is None or poller.watches(Component.MEMORY, answer))
        }
        new, self._expected, self._waiting = deduplication.drop_duplicates(
            self._expected,
            seen,
            overlapping,
            now,
            earliest,
            waiting=self._waiting,
            patience=patience,
        )
        return [*new, *itertools.chain(*reports.values())]


#: A reading, or why there is none, or None while the source has not answered.
_Answer = Reading | SourceError | None


def _unwatched(answers: Mapping["_Poller", _Answer]) -> dict[Component, str]:
    """Return each component that no source watches, with each source's reason."""
    real = {p: a for p, a in answers.items() if not p.synthetic}
    # With every real source turned off, the injector stands for the hardware.
    answers = real or dict(answers)
    found = {}
    for component in Component:
        if any(poller.watches(component, each) for poller, each in answers.items()):
            continue
        causes = []
        for poller, answer in answers.items():
            if isinstance(answer, Reading):
                if cause := answer.unwatched.get(component):
                    causes.append(poller.line(cause))
            elif poller.is_for(component):
                causes.append(poller.line(str(answer or "it has not answered yet")))
        remedy = f"set up {_USUAL_SOURCE[component]}, and see [{GROUP}] enabled"
        why = "; ".join(causes) or f"no source reads them; {remedy}"
        found[component] = f"Nobody watches for {component} errors: {why}"
    return found


class _Call:
    """One read of a source, in a thread that cannot hold up the service's exit."""

    def __init__(
        self, source: Source, cursor: Cursor | None, now: float, wake: threading.Event
    ) -> None:
        self.answer: _Answer = None
        self.done = threading.Event()
        self.began, self._wake = clock.monotonic(), wake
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

    def _run(self, source: Source, cursor: Cursor | None, now: float) -> None:
        try:
            read = functools.partial(source.read, cursor, now)
            blocks = getattr(source, "reads_files", False)
            self.answer = _checked(threads.in_a_real_thread(read) if blocks else read())
        except SourceError as error:
            self.answer = error
        except BaseException as error:  # eventlet's Timeout is no Exception.
            self.answer = SourceError(f"{type(error).__name__}: {error}")
        finally:
            self.done.set()
            self._wake.set()


class _Poller:
    """A source, its cursor, and at most one call to it.

    The cursor moves only as an answer is collected, so a late one loses nothing.
    """

    def __init__(
        self, source: Source, kept: Mapping[str, Cursor], rebooted: bool, timeout: float
    ) -> None:
        self.source = source
        self.name = name = source.name
        self.cursor = kept.get(name) if source.survives_reboot or not rebooted else None
        self.conditions = decode_conditions(kept.get(_CONDITIONS, {}).get(name, ()))
        self._timeout: float = getattr(source, "timeout", timeout)
        self.optional: bool = getattr(source, "optional", False)
        self.synthetic: bool = getattr(source, "synthetic", False)
        self.may_be_late: bool = getattr(source, "may_be_late", False)
        self.knows_places: bool = getattr(source, "knows_places", False)
        self.worked = name in kept or name in kept.get(_WORKED, {})
        self.serials: Mapping[str, str] = {}
        self.call: _Call | None = None
        self._call_is_stale = False
        self._skip_errors = False
        self._last: _Answer = None

    @property
    def is_new(self) -> bool:
        """Tell whether nothing is known of the source: no cursor, and no answer."""
        return self.cursor is None and self._last is None

    def line(self, cause: str) -> str:
        return " ".join(f"{self.name}: {cause}".split())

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
        if isinstance(answer, NothingToRead) and self.optional and not self.worked:
            return []
        return [] if answer is None else [str(answer)]

    def owes_its_log(self, answer: _Answer) -> bool:
        """Tell whether this answer leaves unread a log that could explain a crash."""
        fatal = any(self.is_for(c) for c in Component if c is not Component.DISK)
        explains: bool = getattr(self.source, "explains_crashes", fatal)
        failed = answer is None or bool(self.faults(answer))
        return self.source.survives_reboot and explains and failed

    def join(self) -> None:
        """Wait until the call has ended or is overdue."""
        if (call := self.call) and call.answer is None:
            call.done.wait(max(0, call.began + self._timeout - clock.monotonic()))

    def current_answer(self) -> _Answer:
        """Return the last answer, or an error if the next is overdue."""
        if self.call and clock.monotonic() - self.call.began >= self._timeout:
            return SourceError(f"no answer within {self._timeout:g} s")
        return self._last

    def start(self, now: float, answered: threading.Event) -> _Call:
        self.call = _Call(self.source, self.cursor, now, answered)
        self._call_is_stale = False
        return self.call

    def collect(self) -> Reading | None:
        if self.call is None or self.call.answer is None:
            return None
        answer, self.call = self.call.answer, None
        self._last = answer
        if self._call_is_stale:
            return None
        if not isinstance(answer, Reading):
            # A reset is the operator's way to end what a lost source has last said.
            if self._skip_errors:
                self.conditions = ()
            return None
        self.cursor, self.conditions = answer.cursor, tuple(answer.conditions)
        self.worked, self.serials = True, answer.serials
        if self._skip_errors:
            self._skip_errors = False
            return dataclasses.replace(answer, errors=())
        return answer

    def reset_baselines(self) -> None:
        self._call_is_stale = True
        self._skip_errors = True
        self.worked = False
        # Without its cursor the injector would play its file again.
        if not getattr(self.source, "keeps_its_place", False):
            self.cursor = None


def _checked(reading: Reading) -> Reading:
    """Return a clean copy of a reading, so that a plug-in's mistake fails here."""
    for error in reading.errors:
        if not isinstance(error.count, int) or error.count < 0:
            raise SourceError(f"{error.count!r} is not a count")
    return Reading(
        errors=add_up(
            dataclasses.replace(
                error,
                part=str(error.part)[:_MAX_PART],
                place=_checked_place(error.place),
            )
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
        serials={str(k): str(v)[:_MAX_PART] for k, v in reading.serials.items()},
        replaced=[str(part)[:_MAX_PART] for part in reading.replaced],
        crash_causes=[str(why)[:_MAX_PART] for why in reading.crash_causes[-8:]],
    )


def _checked_place(place: object) -> Place | None:
    """Return a clean copy of a place. An address that means unknown is left out."""
    if place is None:
        return None
    if not isinstance(place, Place):
        raise SourceError(f"{reprlib.repr(place)} is not a Place")
    for name in ("row", "column", "address"):
        value = getattr(place, name)
        if value is not None and (type(value) is not int or not 0 <= value < 2**64):
            raise SourceError(f"{reprlib.repr(value)} is not a valid {name}")
    bank, address = str(place.bank)[:_MAX_PART], places.physical(place.address)
    return Place(bank, place.row, place.column, address)
