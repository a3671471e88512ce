"""Reads all of a host's sources at once, and outlives their faults."""

import dataclasses
import json
import threading
import time
from collections.abc import Mapping, Sequence

from nova_uniserver.conf import plugins
from nova_uniserver.conf.sources import GROUP, SOURCES, SourceSettings
from nova_uniserver.policy.errors import ErrorCount
from nova_uniserver.sources.base import Cursor, Reading, Source, SourceError, add_up


def linux_sources(settings: SourceSettings) -> list[Source]:
    return [
        plugins.load(SOURCES, name, f"[{GROUP}] enabled")(settings)
        for name in settings.enabled
    ]


@dataclasses.dataclass(frozen=True)
class Harvest:
    #: New errors: one row for each component and severity that has any.
    errors: tuple[ErrorCount, ...]
    #: For the state file, by source name. Equal to the last while nothing happens.
    cursors: Mapping[str, Cursor]
    faults: tuple[str, ...]
    #: No source works. The faults say why.
    blind: bool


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
        self._feeds = [
            _Feed(
                source,
                cursors.get(source.name)
                if source.survives_reboot or not rebooted
                else None,
            )
            for source in sources
        ]

    def read(self, now: float) -> Harvest:
        """The errors since the last call. Never raises, and waits one timeout."""
        with self._lock:
            deadline = time.monotonic() + self._timeout
            late = [feed.collect() for feed in self._feeds]
            # A source that is still stuck has had its timeout: do not wait again.
            started = [feed.start(now) for feed in self._feeds if not feed.busy]
            for call in started:
                call.done.wait(max(0.0, deadline - time.monotonic()))
            return self._harvest(late, [feed.collect() for feed in self._feeds])

    def forget(self) -> None:
        """Make the next reading of each source a baseline."""
        with self._lock:
            for feed in self._feeds:
                feed.forget()

    def _harvest(self, late: list["_Answer"], fresh: list["_Answer"]) -> Harvest:
        faults = [] if self._feeds else ["no source is enabled"]
        for feed, answer in zip(self._feeds, fresh, strict=True):
            faults += [
                " ".join(f"{feed.source.name}: {cause}".split())
                for cause in self._causes(answer)
            ]
        readings = [each for each in late + fresh if isinstance(each, Reading)]
        return Harvest(
            errors=add_up(error for each in readings for error in each.errors),
            cursors={
                feed.source.name: feed.cursor
                for feed in self._feeds
                if feed.cursor is not None
            },
            faults=tuple(faults),
            blind=not readings,
        )

    def _causes(self, answer: "_Answer") -> Sequence[str]:
        if answer is None:
            return [f"no answer within {self._timeout:g} s"]
        return answer.faults if isinstance(answer, Reading) else [answer]


#: A reading, or why there is none, or None while the source has not answered.
_Answer = Reading | str | None


class _Call:
    """One read of a source, in a thread that cannot hold up the service's exit."""

    def __init__(self, source: Source, cursor: Cursor | None, now: float) -> None:
        self.answer: _Answer = None
        self.done = threading.Event()
        thread = threading.Thread(
            target=self._run,
            args=(source, cursor, now),
            name=f"uniserver-source-{source.name}",
            daemon=True,
        )
        try:
            thread.start()
        except RuntimeError as error:
            self.answer = str(error)
            self.done.set()

    def _run(self, source: Source, cursor: Cursor | None, now: float) -> None:
        try:
            self.answer = _checked(source.read(cursor, now))
        except SourceError as error:
            self.answer = str(error)
        except BaseException as error:  # eventlet's Timeout is no Exception.
            self.answer = f"{type(error).__name__}: {error}"
        finally:
            self.done.set()


class _Feed:
    """A source, its cursor, and at most one call to it.

    The cursor moves only as an answer is collected, so a late one loses nothing.
    """

    def __init__(self, source: Source, cursor: Cursor | None) -> None:
        self.source = source
        self.cursor = cursor
        self._call: _Call | None = None
        self._call_is_stale = False
        self._skip_errors = False

    @property
    def busy(self) -> bool:
        return self._call is not None

    def start(self, now: float) -> _Call:
        self._call = _Call(self.source, self.cursor, now)
        self._call_is_stale = False
        return self._call

    def collect(self) -> _Answer:
        if self._call is None or not self._call.done.is_set():
            return None
        answer, self._call = self._call.answer, None
        if self._call_is_stale:
            return None
        if isinstance(answer, Reading):
            self.cursor = answer.cursor
            if self._skip_errors:
                self._skip_errors = False
                return dataclasses.replace(answer, errors=())
        return answer

    def forget(self) -> None:
        self._call_is_stale = True
        self._skip_errors = True
        # A lasting cursor is a place in a series. Without it the injector would
        # play its file again.
        if not self.source.survives_reboot:
            self.cursor = None


def _checked(reading: Reading) -> Reading:
    """A plug-in's mistake must fail here, not in the predictor or the state file."""
    for error in reading.errors:
        if not isinstance(error.count, int) or error.count < 0:
            raise SourceError(f"{error.count!r} is not a count")
    return Reading(
        errors=add_up(error for error in reading.errors if error.count),
        cursor=json.loads(json.dumps(dict(reading.cursor), allow_nan=False)),
        faults=tuple(str(fault) for fault in reading.faults),
    )
