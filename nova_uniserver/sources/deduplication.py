"""Counts an error once although several sources report it, at different times.

Errors have no identity that the sources share. So when one source reports an error, a
duplicate is expected from each of the others for a while, and is dropped when it comes.
A source that dates its reports may be much later: its overdue duplicates are kept.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from nova_uniserver.policy.errors import ErrorCount, Severity

#: Seconds. A source that has no duplicate this much later has missed the error.
WINDOW = 60.0
# During a long outage of a source, its oldest expected duplicates are merged.
_MAX_BATCHES = 16
_OVERDUE = "/overdue"

#: By source and kind, [time, count] of the expected duplicates, oldest first. JSON.
Expected = Mapping[str, Mapping[str, Sequence[Sequence[Any]]]]
_Batches = list[list[Any]]


def drop_duplicates(
    expected: Expected,
    reports: Mapping[str, Iterable[ErrorCount]],
    sources: Collection[str],
    now: float,
    earliest: Mapping[str, float] | None = None,
) -> tuple[list[ErrorCount], Expected]:
    """Return the new errors in these reports, and the duplicates still expected.

    For each source that may be late, earliest has the date of its oldest report.
    """
    earliest = earliest or {}
    pending = {name: collections.defaultdict[str, _Batches](list) for name in sources}
    for source, kinds in pending.items():
        kinds |= {k: list(map(list, v)) for k, v in expected.get(source, {}).items()}
    new = []
    rows = [(source, error) for source in reports for error in reports[source]]
    for source, error in sorted(rows, key=lambda row: _vagueness(row[1])):
        kind = _kind(error)
        since = earliest.get(source, math.inf) - WINDOW
        count = _subtract(pending[source][kind + _OVERDUE], error.count, since)
        if count := _subtract(pending[source][kind], count):
            new.append(dataclasses.replace(error, count=count))
            for other in pending.keys() - {source}:
                _expect(pending[other][kind], now, count)
    for source in reports:
        _expire(pending[source], now, keep=source in earliest)
    left = {s: {k: v for k, v in kinds.items() if v} for s, kinds in pending.items()}
    return new, {source: kinds for source, kinds in left.items() if kinds}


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
    corrected = error.severity is Severity.CORRECTED
    return f"{error.component}/{'corrected' if corrected else 'other'}"


def _vagueness(error: ErrorCount) -> tuple[bool, bool]:
    """Return a sort key that puts the more precise of two duplicates first."""
    return error.severity is not Severity.DEFERRED, not error.part


def _subtract(batches: _Batches, count: int, since: float = -math.inf) -> int:
    """Take the count off the batches after that time, and return what is left of it."""
    for batch in batches:
        met = min(count, batch[1]) if batch[0] > since else 0
        count, batch[1] = count - met, batch[1] - met
    batches[:] = [each for each in batches if each[1]]
    return count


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
    batches.append([now, count])
    if len(batches) > _MAX_BATCHES:
        batches[1][1] += batches[0][1]
        del batches[0]
