"""Reads all of a host's sources at once, and outlives their faults."""

import dataclasses
import functools
import itertools
import json
import threading
import time
from collections.abc import Mapping, Sequence

from nova_uniserver.compat import threads
from nova_uniserver.conf import plugins
from nova_uniserver.conf.sources import GROUP, SOURCES, SourceSettings
from nova_uniserver.policy.errors import ErrorCount
from nova_uniserver.sources import echoes
from nova_uniserver.sources.base import Cursor, Reading, Source, SourceError, add_up

#: Seconds for which a reading waits for slower ones, which otherwise count later.
GRACE = 0.25
# Kept beside the cursors, since the two must move together.
_ECHOES = "(echoes)"
_MAX_PART = 200


def linux_sources(settings: SourceSettings) -> list[Source]:
    return [
        plugins.load(SOURCES, name, f"[{GROUP}] enabled")(settings)
        for name in settings.enabled
    ]


@dataclasses.dataclass(frozen=True)
class Harvest:
    #: New errors: one row for each component, severity and part that has any.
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
        #: Set whenever a source answers.
        self._answered = threading.Event()
        self._expected: echoes.Expected = {
            feed.source.name: owed
            for feed in self._feeds
            if feed.cursor is not None
            and (owed := cursors.get(_ECHOES, {}).get(feed.source.name))
        }

    def read(self, now: float) -> Harvest:
        """The errors since the last call. Never raises, and waits one timeout."""
        with self._lock:
            late = [feed.collect() for feed in self._feeds]
            # A source that is still at work has had its wait.
            idle = [feed for feed in self._feeds if not feed.busy]
            self._wait([feed.start(now, self._answered) for feed in idle])
            fresh = [feed.collect() for feed in self._feeds]
            reports = {
                feed: [error for each in readings for error in each.errors]
                for feed, *answers in zip(self._feeds, late, fresh, strict=True)
                if (readings := list(filter(None, answers)))
            }
            return self._harvest(self._news(reports, now))

    def forget(self) -> None:
        """Make the next reading of each source a baseline."""
        with self._lock:
            self._expected = {}
            for feed in self._feeds:
                feed.forget()

    def _wait(self, calls: Sequence["_Call"]) -> None:
        """Once one source has a reading, a slow one must not hold that up."""
        began = time.monotonic()
        while True:
            self._answered.clear()
            useful = any(isinstance(call.answer, Reading) for call in calls)
            limit = min(self._timeout, GRACE) if useful else self._timeout
            left = began + limit - time.monotonic()
            if left <= 0 or all(call.answer is not None for call in calls):
                return
            self._answered.wait(left)

    def _news(
        self, reports: Mapping["_Feed", Sequence[ErrorCount]], now: float
    ) -> list[ErrorCount]:
        # One without a cursor begins with a baseline, and so owes no echo.
        witnesses = {
            feed.source.name: feed
            for feed in self._feeds
            if getattr(feed.source, "overlaps", False) and feed.cursor is not None
        }
        seen = {name: reports[f] for name, f in witnesses.items() if f in reports}
        news, self._expected = echoes.sift(self._expected, seen, witnesses, now)
        others = (reports[feed] for feed in reports if feed.source.name not in seen)
        return [*news, *itertools.chain(*others)]

    def _harvest(self, news: Sequence[ErrorCount]) -> Harvest:
        answers = {feed: feed.standing(self._timeout) for feed in self._feeds}
        faults = [] if self._feeds else ["no source is enabled"]
        for feed, answer in answers.items():
            causes = answer.faults if isinstance(answer, Reading) else [answer]
            faults += [
                " ".join(f"{feed.source.name}: {cause}".split())
                for cause in causes
                if cause
            ]
        cursors = {f.source.name: f.cursor for f in self._feeds if f.cursor is not None}
        works = any(isinstance(answer, Reading) for answer in answers.values())
        blind = not (works or news)
        return Harvest(
            errors=add_up(news),
            cursors=cursors | {_ECHOES: self._expected} if self._expected else cursors,
            faults=tuple(faults or ["no source has answered yet"] * blind),
            blind=blind,
        )


#: A reading, or why there is none, or None while the source has not answered.
_Answer = Reading | str | None


class _Call:
    """One read of a source, in a thread that cannot hold up the service's exit."""

    def __init__(
        self, source: Source, cursor: Cursor | None, now: float, bell: threading.Event
    ) -> None:
        self.answer: _Answer = None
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
            self.answer = str(error)

    def _read(self, source: Source, cursor: Cursor | None, now: float) -> Reading:
        read = functools.partial(source.read, cursor, now)
        blocks = getattr(source, "reads_files", False)
        return threads.in_a_real_thread(read) if blocks else read()

    def _run(self, source: Source, cursor: Cursor | None, now: float) -> None:
        try:
            self.answer = _checked(self._read(source, cursor, now))
        except SourceError as error:
            self.answer = str(error)
        except BaseException as error:  # eventlet's Timeout is no Exception.
            self.answer = f"{type(error).__name__}: {error}"
        finally:
            self._bell.set()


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
        self._last: _Answer = None

    @property
    def busy(self) -> bool:
        return self._call is not None

    def standing(self, timeout: float) -> _Answer:
        """Its last answer, unless the next is overdue."""
        timeout = getattr(self.source, "timeout", timeout)
        if self._call and time.monotonic() - self._call.began >= timeout:
            return f"no answer within {timeout:g} s"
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
        if self._call_is_stale or not isinstance(answer, Reading):
            return None
        self.cursor = answer.cursor
        if self._skip_errors:
            self._skip_errors = False
            return dataclasses.replace(answer, errors=())
        return answer

    def forget(self) -> None:
        self._call_is_stale = True
        self._skip_errors = True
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
    )
