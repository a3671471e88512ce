"""Counts an error once although several sources report it, at different times.

Errors have no identity that the sources share. So when one source reports an error, a
duplicate is expected from each of the others for a while, and is dropped when it comes.
A source that dates its reports may be much later: its overdue duplicates are kept.

Of two duplicates, the better place counts. So a corrected memory error without an
address waits while a source that knows places has still to report it.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity

#: Seconds. A source that has no duplicate this much later has missed the error.
WINDOW = 60.0
# During a long outage of a source, its oldest expected duplicates are merged.
_MAX_BATCHES = 16
_OVERDUE = "/overdue"
#: More errors than one machine check can count are a storm, and do not wait.
MAX_WAITING_ERRORS = 2**15 - 1
_MAX_WAITING_ROWS = 64

#: By source and kind, [time, count] of the expected duplicates, oldest first. JSON.
Expected = Mapping[str, Mapping[str, Sequence[Sequence[Any]]]]
#: The corrected memory errors that wait for a better place. JSON.
Waiting = Sequence[Mapping[str, Any]]
_Batches = list[list[Any]]


class Outcome(NamedTuple):
    #: The errors that count now.
    new: list[ErrorCount]
    expected: Expected
    waiting: Waiting


@dataclasses.dataclass
class _Uncounted:
    """An error that a duplicate can still improve."""

    error: ErrorCount
    since: float
    seen_by: list[str]


def drop_duplicates(
    expected: Expected,
    reports: Mapping[str, Iterable[ErrorCount]],
    sources: Collection[str],
    now: float,
    earliest: Mapping[str, float] | None = None,
    *,
    waiting: Waiting = (),
    patience: Mapping[str, float] | None = None,
) -> Outcome:
    """Return the errors that count now, and what the next call must be given.

    For each source that may be late, earliest has the date of its oldest report.
    For each source that would tell a place, patience has the seconds to wait for it.
    """
    earliest = earliest or {}
    pending = {name: collections.defaultdict[str, _Batches](list) for name in sources}
    for source, kinds in pending.items():
        kinds |= {k: list(map(list, v)) for k, v in expected.get(source, {}).items()}
    uncounted = list(map(_decode, waiting))
    rows = [(source, error) for source in reports for error in reports[source]]
    for source, error in sorted(rows, key=lambda row: _vagueness(row[1])):
        kind, count = _kind(error), error.count
        since = earliest.get(source, math.inf) - WINDOW
        count -= sum(
            n for _, n in _take(pending[source][kind + _OVERDUE], count, since)
        )
        for time, met in _take(pending[source][kind], count):
            _improve(uncounted, source, dataclasses.replace(error, count=met), time)
            count -= met
        if count:
            new = dataclasses.replace(error, count=count)
            uncounted.append(_Uncounted(new, now, [source]))
            for other in pending.keys() - {source}:
                _expect(pending[other][kind], now, count)
    for source in reports:
        _expire(pending[source], now, keep=source in earliest)
    left = {s: {k: v for k, v in kinds.items() if v} for s, kinds in pending.items()}
    due, still = _split(uncounted, patience or {}, now)
    return Outcome(due, {s: kinds for s, kinds in left.items() if kinds}, still)


def fullest(
    totals: Mapping[str, Sequence[ErrorCount]],
) -> list[tuple[str, ErrorCount]]:
    """Return, for each kind of error, the rows of the source that has the most."""
    sums = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for source, rows in totals.items():
        for row in rows:
            sums[_kind(row)][source] += row.count
    return [
        (source, row)
        for source, rows in totals.items()
        for row in rows
        if sums[_kind(row)].most_common(1)[0][0] == source
    ]


def _kind(error: ErrorCount) -> str:
    """Return the key on which duplicates match. To EDAC, deferred is uncorrected."""
    return f"{error.component}/{'corrected' if _is_corrected(error) else 'other'}"


def _is_corrected(error: ErrorCount) -> bool:
    return error.severity is Severity.CORRECTED


def _vagueness(error: ErrorCount) -> tuple[bool, tuple[bool, bool], bool]:
    """Return a sort key that puts the more precise of two duplicates first."""
    return error.severity is not Severity.DEFERRED, _lacks(error), not error.part


def _lacks(error: ErrorCount) -> tuple[bool, bool]:
    """Return whether the error lacks an address, and whether it lacks a cell."""
    place = error.place or Place()
    return place.address is None, place.row is None or place.column is None


def _improve(
    uncounted: list[_Uncounted], source: str, duplicate: ErrorCount, time: float
) -> None:
    """Add what a duplicate knows to the errors that were first reported by then."""
    head, left = (duplicate.component, _is_corrected(duplicate)), duplicate.count
    same = [
        each
        for each in uncounted
        if source not in each.seen_by
        and each.since <= time
        and (each.error.component, _is_corrected(each.error)) == head
    ]
    for each in sorted(same, key=lambda each: each.error.part != duplicate.part):
        error = each.error
        if error.count > left:
            rest = dataclasses.replace(error, count=error.count - left)
            uncounted.append(_Uncounted(rest, each.since, each.seen_by))
        best, other = sorted((error, duplicate), key=lambda e: (_lacks(e), not e.place))
        count, part = min(error.count, left), best.part or other.part
        each.error = dataclasses.replace(
            error, count=count, part=part, place=best.place
        )
        each.seen_by = [*each.seen_by, source]
        if not (left := left - count):
            return


def _split(
    uncounted: Iterable[_Uncounted], patience: Mapping[str, float], now: float
) -> tuple[list[ErrorCount], Waiting]:
    """Return the errors that count now, and those that wait for a better place."""
    due, waiting = list[_Uncounted](), list[_Uncounted]()
    for each in uncounted:
        error = each.error
        waits = (
            error.component is Component.MEMORY
            and _is_corrected(error)
            and (not error.place or error.place.address is None)
            and any(
                source not in each.seen_by and abs(now - each.since) < seconds
                for source, seconds in patience.items()
            )
        )
        (waiting if waits else due).append(each)
    errors = sum(each.error.count for each in waiting)
    if errors > MAX_WAITING_ERRORS or len(waiting) > _MAX_WAITING_ROWS:
        due, waiting = due + waiting, []
    return [each.error for each in due], list(map(_encode, waiting))


def _encode(each: _Uncounted) -> dict[str, Any]:
    error = each.error
    return {
        "count": error.count,
        "part": error.part,
        "place": error.place and dataclasses.asdict(error.place),
        "since": each.since,
        "seen_by": each.seen_by,
    }


def _decode(row: Mapping[str, Any]) -> _Uncounted:
    place = Place(**row["place"]) if row["place"] else None
    head = Component.MEMORY, Severity.CORRECTED
    error = ErrorCount(*head, row["count"], row["part"], place)
    return _Uncounted(error, row["since"], list(row["seen_by"]))


def _take(
    batches: _Batches, count: int, since: float = -math.inf
) -> list[tuple[float, int]]:
    """Take the count off the batches after that time, and return what each gave."""
    taken = []
    for batch in batches:
        if met := min(count, batch[1]) if batch[0] > since else 0:
            count, batch[1] = count - met, batch[1] - met
            taken.append((batch[0], met))
    batches[:] = [each for each in batches if each[1]]
    return taken


def _expire(pending: dict[str, _Batches], now: float, *, keep: bool) -> None:
    """Stop waiting for the duplicates that are too old, or keep them as overdue."""
    for kind in [each for each in pending if not each.endswith(_OVERDUE)]:
        batches, pending[kind] = pending[kind], []
        for time, count in batches:
            if abs(now - time) < WINDOW:
                pending[kind].append([time, count])
            elif keep:
                _expect(pending.setdefault(kind + _OVERDUE, []), time, count)


def _expect(batches: _Batches, now: float, count: int) -> None:
    if batches and batches[-1][0] == now:
        count += batches.pop()[1]
    batches.append([now, count])
    if len(batches) > _MAX_BATCHES:
        batches[1][1] += batches[0][1]
        del batches[0]
