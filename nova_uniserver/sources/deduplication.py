"""Counts once an error that several witnesses report, each in its own time.

Errors have no identity that all witnesses share. So each error that one reports is
expected from the others for a while, and a report that meets it is its echo. What is
overdue from a witness that dates its reports is kept, for reports that are as old.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from nova_uniserver.policy.errors import ErrorCount, Severity

#: Seconds. A witness that answers this much later, without the echo, missed the error.
PATIENCE = 60.0
# Those of a witness that is away for long are merged, so that they stay few.
_MAX_BATCHES = 16
_OVERDUE = "/overdue"

#: By witness and kind, [time, count] of the echoes to come, oldest first. Plain JSON.
Expected = Mapping[str, Mapping[str, Sequence[Sequence[Any]]]]


def sift(
    expected: Expected,
    reports: Mapping[str, Iterable[ErrorCount]],
    witnesses: Collection[str],
    now: float,
    earliest: Mapping[str, float] | None = None,
) -> tuple[list[ErrorCount], Expected]:
    """Return the news among what some of the witnesses have just reported.

    For each witness that may be late, earliest has the date of its oldest report.
    """
    earliest = earliest or {}
    owed = {
        witness: collections.defaultdict(
            list,
            {k: list(map(list, v)) for k, v in expected.get(witness, {}).items()},
        )
        for witness in witnesses
    }
    news = []
    rows = [(witness, error) for witness in reports for error in reports[witness]]
    for witness, error in sorted(rows, key=lambda row: _vagueness(row[1])):
        kind = _kind(error)
        since = earliest.get(witness, math.inf) - PATIENCE
        count = _settle(owed[witness][kind + _OVERDUE], error.count, since)
        if count := _settle(owed[witness][kind], count):
            news.append(dataclasses.replace(error, count=count))
            for other in owed.keys() - {witness}:
                _expect(owed[other][kind], now, count)
    for witness in reports:
        _expire(owed[witness], now, keep=witness in earliest)
    left = {w: {k: v for k, v in kinds.items() if v} for w, kinds in owed.items()}
    return news, {witness: kinds for witness, kinds in left.items() if kinds}


def fullest(
    totals: Mapping[str, Sequence[ErrorCount]],
) -> list[tuple[str, ErrorCount]]:
    """Of each kind of error, the rows of the witness that has seen the most."""
    sums = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for witness, rows in totals.items():
        for row in rows:
            sums[_kind(row)][witness] += row.count
    return [
        (witness, row)
        for witness, rows in totals.items()
        for row in rows
        if sums[_kind(row)].most_common(1)[0][0] == witness
    ]


def _kind(error: ErrorCount) -> str:
    """EDAC's counters take a deferred error for an uncorrected one."""
    corrected = error.severity is Severity.CORRECTED
    return f"{error.component}/{'corrected' if corrected else 'other'}"


def _vagueness(error: ErrorCount) -> tuple[bool, bool]:
    """Of reports that come together, the one that says most counts."""
    return error.severity is not Severity.DEFERRED, not error.part


def _settle(batches: list[list[Any]], count: int, since: float = -math.inf) -> int:
    """Take the count off the batches after that time, and return what is left of it."""
    for batch in batches:
        met = min(count, batch[1]) if batch[0] > since else 0
        count, batch[1] = count - met, batch[1] - met
    batches[:] = [each for each in batches if each[1]]
    return count


def _expire(owed: dict[str, list[list[Any]]], now: float, *, keep: bool) -> None:
    """Stop waiting for the echoes that are too old, or keep them as overdue."""
    for kind in [each for each in owed if not each.endswith(_OVERDUE)]:
        batches, owed[kind] = owed[kind], []
        for time, count in batches:
            if abs(now - time) < PATIENCE:
                owed[kind].append([time, count])
            elif keep:
                _expect(owed.setdefault(kind + _OVERDUE, []), time, count)


def _expect(batches: list[list[Any]], now: float, count: int) -> None:
    batches.append([now, count])
    if len(batches) > _MAX_BATCHES:
        batches[1][1] += batches[0][1]
        del batches[0]
