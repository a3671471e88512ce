"""The database in which rasdaemon records the kernel's error events."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import math
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nova_uniserver import clock
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, DatedError, ErrorCount, Severity
from nova_uniserver.sources import deduplication, lockless, pcie
from nova_uniserver.sources.base import Cursor, Reading, SourceError, add_up
from nova_uniserver.sources.edac import EdacSource
from nova_uniserver.sources.kernel import Kernel
from nova_uniserver.sources.ras_tables import TABLES, Ambiguous, Context

#: Of each table, one poll reads so many rows with their places.
PLACED_ROWS = 4096
#: It only counts the others, up to so many. The rest follows at the next poll.
MAX_ROWS = 2_000_000
#: Of each table, history() reads so many of the newest rows.
HISTORY_ROWS = 100_000
# The rows of one query, which must be short enough to repeat after a commit.
_QUERY_ROWS = 20_000
# Seconds between the rows that rasdaemon writes for one error, at most.
_ROW_GAP = 5.0
# A clock that says less than the year 2000 has not been set.
_CLOCK_SET = 946_684_800

#: The id and the timestamp of a table's last row that has been read.
Position = Sequence[Any]
_START: Position = [0, None]
_LAST_ID = 2**63 - 1
# In the cursor: the duplicates that one table still expects from another, and the
# machine checks that wait for the EDAC driver's row.
_EXPECTED, _WAITING = "echoes", "waiting"
# Also in the cursor: the poll has found more rows than it reads with their places.
_STORM = "storm"


@dataclasses.dataclass(frozen=True)
class _Extract:
    """What one table holds between two positions."""

    end: Position
    errors: Sequence[ErrorCount] = ()
    faults: Sequence[str] = ()
    #: About rows that may or may not be errors.
    warnings: Sequence[str] = ()
    #: Among them is that of the oldest error.
    timestamps: Collection[object] = ()
    #: The row at the first position is gone, or is another.
    rewritten: bool = False


class RasdaemonSource:
    name = "rasdaemon"
    components = (Component.MEMORY, Component.CPU, Component.PCIE)
    survives_reboot = True
    overlaps = True
    knows_places = True
    may_be_late = True
    reads_files = True

    def __init__(self, settings: SourceSettings) -> None:
        self.optional = self.name not in settings.enabled
        self._path, self._process = settings.rasdaemon_db, settings.rasdaemon_process
        self._daemon: Path | None = None
        self._sysfs, self._kernel = settings.sysfs_root, Kernel(settings)
        self._edac = EdacSource(settings)
        #: Those that totals() has last seen.
        self.warnings: Sequence[str] = ()

    def totals(self) -> Sequence[ErrorCount]:
        access = pcie.greater_access({}, pcie.guest_access(self._sysfs))
        query = functools.partial(self._extract, {}, None, False, access)
        tables, _ = lockless.read(self._path, query)
        if faults := self._faults(tables):
            raise SourceError(faults[0])
        self.warnings = self._warnings(tables)
        rows = deduplication.fullest({name: t.errors for name, t in tables.items()})
        quiet = (ErrorCount(Component.MEMORY, Severity.CORRECTED, 0),)
        return add_up(row for _, row in rows) or quiet

    def history(self) -> Sequence[DatedError]:
        access = pcie.greater_access({}, pcie.guest_access(self._sysfs))
        return history(self._path, HISTORY_ROWS, access)

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        reached = pcie.guest_access(self._sysfs)
        reading = (
            self._baseline() if cursor is None else self._since(cursor, reached, now)
        )
        stopped = self._why_stopped()
        # A database that has only been left behind is no fault.
        worked = not stopped or bool(cursor and cursor.get("worked", True))
        expected = worked or not self.optional
        return dataclasses.replace(
            reading,
            cursor={**reading.cursor, "access": reached, "worked": worked},
            faults=[*reading.faults, *[stopped] * bool(stopped and expected)],
            unwatched=dict.fromkeys(self.components, stopped)
            if stopped
            else self._unwatched(reading.cursor["places"]),
        )

    def _why_stopped(self) -> str:
        """Return why no event reaches the database, or "" if events do."""
        if self._process and not self._runs():
            return (
                f"no process {self._process} runs, so nothing writes {self._path}; "
                "start it with --record"
            )
        return self._kernel.never_wakes_rasdaemon()

    def _unwatched(self, tables: Collection[str]) -> dict[Component, str]:
        """Return what a working rasdaemon cannot see with these tables.

        Memory errors reach it as machine checks, or through an EDAC driver.
        """
        found = {}
        if "aer_event" not in tables:
            found[Component.PCIE] = "it is built without --enable-aer"
        if "mce_record" not in tables:
            found[Component.CPU] = "it is built without --enable-mce"
        elif self._kernel.lacks_machine_checks():
            found[Component.CPU] = "this machine reports no machine checks"
        cause = found.get(Component.CPU) or self._kernel.hides_from_traces()
        if cause and not ("mc_event" in tables and self._edac.sees_memory()):
            found[Component.MEMORY] = cause
        return found

    def _runs(self) -> bool:
        """Return whether rasdaemon runs. The process found last time is tried first."""
        known = [self._daemon] if self._daemon else []
        for each in itertools.chain(known, Path("/proc").glob("[0-9]*/comm")):
            with contextlib.suppress(OSError):
                if each.read_bytes().strip() == self._process.encode():
                    self._daemon = each
                    return True
        return False

    def _since(self, cursor: Cursor, reached: Mapping[str, int], now: float) -> Reading:
        access = pcie.greater_access(cursor.get("access", {}), reached)
        tables = self._catch_up(cursor, access)
        if tables is None:
            return self._baseline(
                f"{self._path}: has been replaced or pruned, so what it holds now is "
                "taken for old"
            )
        reports = {name: each.errors for name, each in tables.items()}
        waiting = cursor.get(_WAITING, ())
        # The kernel traces a machine check before an EDAC driver has decoded it.
        decoded = (waiting or reports.get("mce_record")) and self._edac.sees_memory()
        outcome = deduplication.drop_duplicates(
            cursor[_EXPECTED],
            reports,
            tables,
            now,
            waiting=waiting,
            patience={"mc_event": _ROW_GAP} if decoded and "mc_event" in tables else {},
        )
        storm = any(
            each.end[0] - cursor["places"].get(name, _START)[0] >= PLACED_ROWS
            for name, each in tables.items()
        )
        passing = {_WAITING: outcome.waiting, _STORM: storm}
        return Reading(
            outcome.new,
            {
                **_cursor(tables, cursor["inode"], outcome.expected),
                **{key: value for key, value in passing.items() if value},
            },
            self._faults(tables) + self._warnings(tables),
            earliest=self._earliest(tables, now),
        )

    def _catch_up(
        self, cursor: Cursor, access: Mapping[str, pcie.GuestAccess]
    ) -> dict[str, _Extract] | None:
        """Return what each table holds after the cursor, or None if that is gone."""
        found: dict[str, _Extract] = {}
        # The first poll of a storm is short, so that the host is judged at once.
        left = MAX_ROWS if cursor.get(_STORM) else min(MAX_ROWS, PLACED_ROWS)
        starts = cursor["places"]
        while left:
            rows = min(left, _QUERY_ROWS if found else PLACED_ROWS)
            query = functools.partial(self._extract, starts, rows, not found, access)
            try:
                tables, inode = lockless.read(self._path, query)
            except SourceError:
                if found:
                    # Otherwise a storm could make each poll begin again.
                    break
                raise
            if inode != cursor["inode"] or any(t.rewritten for t in tables.values()):
                return None
            found = {name: _joined(found.get(name), t) for name, t in tables.items()}
            ends = {name: each.end for name, each in tables.items()}
            if all(ends[n][0] - starts.get(n, _START)[0] < rows for n in ends):
                break
            starts, left = ends, left - rows
        return found

    def _earliest(self, tables: Mapping[str, _Extract], now: float) -> float:
        """Return when the oldest error happened, which is what a row's timestamp says.

        One that cannot be true is taken for now, unless rasdaemon is known to be late.
        """
        dates = [_date(t, now) for each in tables.values() for t in each.timestamps]
        if None in dates and self._kernel.never_wakes_rasdaemon():
            return -math.inf
        return min((each for each in dates if each is not None), default=math.inf)

    def _baseline(self, *faults: str) -> Reading:
        query = functools.partial(self._extract, None, None, False, {})
        return Reading((), _cursor(*lockless.read(self._path, query), {}), faults)

    def _faults(self, tables: Mapping[str, _Extract]) -> list[str]:
        return [f"{self._path}: {f}" for each in tables.values() for f in each.faults]

    def _warnings(self, tables: Mapping[str, _Extract]) -> list[str]:
        return [f"{self._path}: {w}" for each in tables.values() for w in each.warnings]

    def _extract(
        self,
        starts: Mapping[str, Position] | None,
        limit: int | None,
        placed: bool,
        access: Mapping[str, pcie.GuestAccess],
        database: sqlite3.Connection,
        again: Mapping[str, _Extract] | None,
    ) -> Mapping[str, _Extract]:
        """Return what each table holds after its start, or without starts, its end."""
        found = {}
        context = Context(access, functools.cache(lambda: _has_deferred(database)))
        for name, columns in _columns(self._path, database).items():
            table = _Table(database, name, columns, context)
            start = None if starts is None else starts.get(name, _START)
            most = table.id_after(start[0], limit) if start and limit else _LAST_ID
            most = again[name].end[0] if again and name in again else most
            found[name] = table.between(start, most, placed=placed)
        return found


def history(
    path: Path,
    newest: int | None = None,
    access: Mapping[str, pcie.GuestAccess] | None = None,
) -> list[DatedError]:
    """Return each error in a database once, oldest first. Undated errors come first.

    With newest, only so many rows of each table are read. Raises SourceError.
    """
    query = functools.partial(_dated_rows, path, newest, access or {})
    tables, _ = lockless.read(path, query)
    date = functools.cache(functools.partial(_date, now=clock.now()))
    rows = [
        (time if (time := date(timestamp) or 0.0) >= _CLOCK_SET else 0.0, name, error)
        for name, (_, errors) in tables.items()
        for timestamp, error in errors
    ]
    # The rows of one error are at most a second apart, and are judged together.
    moments: dict[float, dict[str, list[ErrorCount]]] = {}
    moment = -math.inf
    for time, name, error in sorted(rows, key=lambda row: row[0]):
        moment = moment if time - moment <= 1 else time
        moments.setdefault(moment, {}).setdefault(name, []).append(error)
    names, found = {name for _, name, _ in rows}, list[DatedError]()
    expected: deduplication.Expected = {}
    before = -math.inf
    for moment, errors in moments.items():
        reports = {name: add_up(each) for name, each in errors.items()}
        expected, before = expected if moment - before <= _ROW_GAP else {}, moment
        new, expected, _ = deduplication.drop_duplicates(
            expected, dict.fromkeys(names, ()) | reports, names, moment
        )
        found += [DatedError(moment or None, each) for each in new]
    return found


#: By table, the last id, and each error with its row's timestamp.
_DatedRows = Mapping[str, tuple[int, Sequence[tuple[object, ErrorCount]]]]


def _dated_rows(
    path: Path,
    newest: int | None,
    access: Mapping[str, pcie.GuestAccess],
    database: sqlite3.Connection,
    again: _DatedRows | None,
) -> _DatedRows:
    found = {}
    context = Context(access, functools.cache(lambda: _has_deferred(database)))
    for name, columns in _columns(path, database).items():
        table = _Table(database, name, columns, context)
        last = (
            again[name][0] if again and name in again else table.position(_LAST_ID)[0]
        )
        first = last - newest if newest else 0
        found[name] = last, list(table.errors(first, last, placed=True, dated=True))
        if table.faults:
            raise SourceError(f"{path}: {next(iter(table.faults.values()))}")
    return found


def _columns(path: Path, database: sqlite3.Connection) -> dict[str, set[str]]:
    """Return the columns of each known table that this rasdaemon has."""
    unknown = f"{path}: is of an unknown version of rasdaemon"
    found = {}
    for name, table in TABLES.items():
        rows = database.execute(f"PRAGMA table_info({name})")
        if columns := {row[1] for row in rows}:
            if lacking := {"id", "timestamp", *table.needed} - columns:
                raise SourceError(f"{unknown}: {name} has no column {min(lacking)}")
            found[name] = columns
    if not found:
        raise SourceError(f"{unknown}: it has no table {', '.join(TABLES)}")
    return found


def _date(timestamp: object, now: float) -> float | None:
    """Return the time of a row, or None if it is no date or lies in the future."""
    try:
        date = datetime.datetime.strptime(str(timestamp), "%Y-%m-%d %H:%M:%S %z")
    except ValueError:
        return None
    return date.timestamp() if date.timestamp() < now + deduplication.WINDOW else None


def _has_deferred(database: sqlite3.Connection) -> bool:
    query = "SELECT 1 FROM mc_event WHERE err_type = 'Deferred' LIMIT 1"
    return database.execute(query).fetchone() is not None


def _cursor(
    tables: Mapping[str, _Extract], inode: int, expected: deduplication.Expected
) -> Cursor:
    places = {name: each.end for name, each in tables.items()}
    return {"inode": inode, "places": places, _EXPECTED: expected}


def _joined(first: _Extract | None, second: _Extract) -> _Extract:
    if first is None:
        return second
    return _Extract(
        second.end,
        add_up([*first.errors, *second.errors]),
        first.faults or second.faults,
        first.warnings or second.warnings,
        first.timestamps or second.timestamps,
    )


class _Table:
    """Reads a table's rows by id, which has an index. Timestamps can be far off."""

    def __init__(
        self,
        database: sqlite3.Connection,
        name: str,
        columns: set[str],
        context: Context,
    ) -> None:
        self._database, self._name = database, name
        self._columns, self._context = columns, context
        #: By cause, about the rows that errors() has left out.
        self.faults, self.warnings = dict[str, str](), dict[str, str]()

    def position(self, highest: int) -> Position:
        row = self._database.execute(
            f"SELECT id, quote(timestamp) FROM {self._name} WHERE id <= ? "
            "ORDER BY id DESC LIMIT 1",
            [highest],
        ).fetchone()
        return list(row or _START)

    def id_after(self, start: int, rows: int) -> int:
        """Return an id that is at most so many rows after the start."""
        query = f"SELECT min(id) - 1 FROM {self._name} WHERE id > ?"
        (before_next,) = self._database.execute(query, [start]).fetchone()
        return min(int(before_next or start) + rows, _LAST_ID)

    def between(self, start: Position | None, most: int, *, placed: bool) -> _Extract:
        end = self.position(most)
        if start is None or start == end:
            return _Extract(end)
        if self.position(start[0]) != start:
            return _Extract(end, rewritten=True)
        rows = list(self.errors(start[0], end[0], placed=placed))
        return _Extract(
            end,
            add_up(error for _, error in rows),
            list(self.faults.values())[:3],
            list(self.warnings.values())[:3],
            {timestamp for timestamp, _ in rows},
        )

    def errors(
        self, after: int, last: int, *, placed: bool, dated: bool = False
    ) -> Iterator[tuple[object, ErrorCount]]:
        """Yield the errors of equal rows together, with their first timestamp.

        SQLite adds up the rows, and does not hold the GIL while it does.
        """
        table = TABLES[self._name]
        terms = dict.fromkeys(table.place, "NULL")
        terms |= {each: each for each in (*table.needed, *table.optional)}
        terms |= {c: f"substr({c}, 1, {n})" for c, n in table.prefixes.items()}
        terms |= {each: each for each in table.place if placed}
        chosen = [terms[each] if each in self._columns else "NULL" for each in terms]
        key = ", ".join([*chosen, "timestamp" if dated else "''"])
        for first, rows, timestamp, *values, _ in self._groups(key, after, last):
            try:
                row = dict(zip(terms, values, strict=True))
                if error := table.meaning(row, rows, self._context):
                    yield timestamp, error
            except ValueError as cause:
                causes = self.warnings if isinstance(cause, Ambiguous) else self.faults
                causes.setdefault(str(cause), f"{self._name}, id {first}: {cause}")

    def _groups(self, key: str, after: int, last: int) -> list[Sequence[Any]]:
        """Return the first id, size, first timestamp and key of each group of rows.

        In a storm most rows equal the first. To count those is quicker than to sort.
        """
        run, span = self._database.execute, [after, last]
        rows = f"FROM {self._name} WHERE id > ?1 AND id <= ?2"
        oldest = f"{rows} ORDER BY id LIMIT 1"
        if not (first := run(f"SELECT id, timestamp, {key} {oldest}", span).fetchone()):
            return []
        others = run(
            f"SELECT min(id), count(*), min(timestamp), {key} {rows} "
            f"AND ({key}) IS NOT (SELECT {key} {oldest}) GROUP BY {key} ORDER BY 1",
            span,
        ).fetchall()
        (total,) = run(f"SELECT count(*) {rows}", span).fetchone()
        equal = total - sum(each[1] for each in others)
        return [(first[0], equal, *first[1:]), *others]
