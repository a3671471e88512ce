"""The database in which rasdaemon records the kernel's error events."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import math
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.sources import deduplication, lockless, pcie
from nova_uniserver.sources.base import Cursor, Reading, SourceError, add_up
from nova_uniserver.sources.edac import EdacSource
from nova_uniserver.sources.kernel import Kernel
from nova_uniserver.sources.ras_tables import TABLES, Ambiguous, Context

#: Of each table in one poll. The rest follows at the next.
MAX_ROWS = 100_000

#: The id and the timestamp of a table's last row that has been read.
Place = Sequence[Any]
_START: Place = [0, None]
# In the cursor: the duplicates that one table still expects from another.
_EXPECTED = "echoes"


@dataclasses.dataclass(frozen=True)
class _Extract:
    """What one table holds between two places."""

    end: Place
    errors: Sequence[ErrorCount] = ()
    faults: Sequence[str] = ()
    #: About rows that may or may not be errors.
    warnings: Sequence[str] = ()
    #: Among them is that of the oldest error.
    timestamps: Collection[object] = ()
    #: The row at the first place is gone, or is another.
    rewritten: bool = False


class RasdaemonSource:
    name = "rasdaemon"
    components = (Component.MEMORY, Component.CPU, Component.PCIE)
    survives_reboot = True
    overlaps = True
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
        query = functools.partial(self._extract, {}, None, access)
        tables, _ = lockless.read(self._path, query)
        if faults := self._faults(tables):
            raise SourceError(faults[0])
        self.warnings = self._warnings(tables)
        rows = deduplication.fullest({name: t.errors for name, t in tables.items()})
        quiet = (ErrorCount(Component.MEMORY, Severity.CORRECTED, 0),)
        return add_up(row for _, row in rows) or quiet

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
        query = functools.partial(self._extract, cursor["places"], MAX_ROWS, access)
        tables, inode = lockless.read(self._path, query)
        if inode != cursor["inode"] or any(each.rewritten for each in tables.values()):
            return self._baseline(
                f"{self._path}: has been replaced or pruned, so what it holds now is "
                "taken for old"
            )
        reports = {name: each.errors for name, each in tables.items()}
        before = cursor[_EXPECTED]
        new, expected = deduplication.drop_duplicates(before, reports, tables, now)
        return Reading(
            new,
            _cursor(tables, inode, expected),
            self._faults(tables) + self._warnings(tables),
            earliest=self._earliest(tables, now),
        )

    def _earliest(self, tables: Mapping[str, _Extract], now: float) -> float:
        """Return when the oldest error happened, which is what a row's timestamp says.

        One that cannot be true is taken for now, unless rasdaemon is known to be late.
        """
        dates = [_date(t, now) for each in tables.values() for t in each.timestamps]
        if None in dates and self._kernel.never_wakes_rasdaemon():
            return -math.inf
        return min((each for each in dates if each is not None), default=math.inf)

    def _baseline(self, *faults: str) -> Reading:
        query = functools.partial(self._extract, None, None, {})
        return Reading((), _cursor(*lockless.read(self._path, query), {}), faults)

    def _faults(self, tables: Mapping[str, _Extract]) -> list[str]:
        return [f"{self._path}: {f}" for each in tables.values() for f in each.faults]

    def _warnings(self, tables: Mapping[str, _Extract]) -> list[str]:
        return [f"{self._path}: {w}" for each in tables.values() for w in each.warnings]

    def _extract(
        self,
        places: Mapping[str, Place] | None,
        limit: int | None,
        access: Mapping[str, pcie.GuestAccess],
        database: sqlite3.Connection,
        again: Mapping[str, _Extract] | None,
    ) -> Mapping[str, _Extract]:
        """Return what each table holds after its place, or without places, its end."""
        found = {}
        context = Context(access, functools.cache(lambda: _has_deferred(database)))
        for name, columns in self._columns(database).items():
            start = None if places is None else places.get(name, _START)
            most = start[0] + limit if start and limit else 2**63 - 1
            most = again[name].end[0] if again and name in again else most
            found[name] = _between(database, name, columns, start, most, context)
        return found

    def _columns(self, database: sqlite3.Connection) -> dict[str, set[str]]:
        """Return the columns of each known table that this rasdaemon has."""
        unknown = f"{self._path}: is of an unknown version of rasdaemon"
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


def _between(
    database: sqlite3.Connection,
    name: str,
    columns: set[str],
    start: Place | None,
    most: int,
    context: Context,
) -> _Extract:
    """Read a table's rows by id, which has an index. Timestamps can be far off."""

    def place(highest: int) -> Place:
        row = database.execute(
            f"SELECT id, quote(timestamp) FROM {name} WHERE id <= ? "
            "ORDER BY id DESC LIMIT 1",
            [highest],
        ).fetchone()
        return list(row or _START)

    end = place(most)
    if start is None or start == end:
        return _Extract(end)
    if place(start[0]) != start:
        return _Extract(end, rewritten=True)
    table, errors, faults = TABLES[name], [], dict[str, str]()
    warnings, timestamps = dict[str, str](), set()
    wanted = (*table.needed, *table.optional)
    terms = {each: each for each in wanted}
    terms |= {each: f"substr({each}, 1, {n})" for each, n in table.prefixes.items()}
    chosen = ", ".join(
        [*(terms[each] if each in columns else "NULL" for each in wanted), "''"]
    )
    for first, rows, timestamp, *values, _ in database.execute(
        f"SELECT min(id), count(*), min(timestamp), {chosen} FROM {name} "
        f"WHERE id > ? AND id <= ? GROUP BY {chosen} ORDER BY 1",
        [start[0], end[0]],
    ):
        try:
            row = dict(zip(wanted, values, strict=True))
            if error := table.meaning(row, rows, context):
                errors.append(error)
                timestamps.add(timestamp)
        except ValueError as cause:
            causes = warnings if isinstance(cause, Ambiguous) else faults
            causes.setdefault(str(cause), f"{name}, id {first}: {cause}")
    few = list(faults.values())[:3], list(warnings.values())[:3]
    return _Extract(end, add_up(errors), *few, timestamps)
