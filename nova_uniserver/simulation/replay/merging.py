"""Counts an error once, although several files or several messages show it."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from nova_uniserver.policy.errors import ErrorCount, Severity
from nova_uniserver.policy.health.cells import PAGE_SIZE
from nova_uniserver.simulation.replay.records import Account, Record, Witness


class _Tolerance(NamedTuple):
    """How far apart the two times of one error can be."""

    seconds: float
    #: If true, only by about a whole number of quarter hours, as time zones are.
    zones: bool = False


_SAME_CLOCK = _Tolerance(1)
_OTHER_CLOCK = _Tolerance(60)
_OTHER_ZONE = _Tolerance(26 * 3600, zones=True)
_ZONE_STEP, _ZONE_SLACK = 900, 2
_ANY_PAGE = -1


@dataclasses.dataclass(slots=True)
class _Sighting:
    time: float
    error: ErrorCount
    zoneless: bool
    #: How many of its errors have no match in the account that is being compared.
    unmatched: int = 0


def distinct(files: Iterable[Sequence[Record]]) -> list[tuple[float, ErrorCount]]:
    """Return the errors of one host, given its records in each file.

    One account of one file never shows an error twice. Of two accounts, the one that
    knows more about an error's place is kept.
    """
    accounts = collections.defaultdict[Account, list[_Sighting]](list)
    for records in files:
        own = collections.defaultdict[Account, list[_Sighting]](list)
        for _, time, error, account in records:
            if error:
                own[account].append(_Sighting(time, error, account.zoneless))
        for account, new in own.items():
            accounts[account] += _news(accounts[account], new, [_SAME_CLOCK], True)
    kept: list[_Sighting] = []
    for account in sorted(accounts, key=_precedence):
        kept += _news(kept, accounts[account], [_OTHER_CLOCK, _OTHER_ZONE], False)
    return [(each.time, each.error) for each in kept]


def _precedence(account: Account) -> tuple[int, bool, str]:
    return list(Witness).index(account.witness), account.zoneless, account.clock


def _news(
    kept: Sequence[_Sighting],
    new: list[_Sighting],
    tolerances: Sequence[_Tolerance],
    same_words: bool,
) -> list[_Sighting]:
    """Return the new errors that match none of the kept. Each can match only one."""
    if not kept:
        return new
    new.sort(key=lambda each: each.time)
    reach = max(each.seconds for each in tolerances)
    near = [e for e in kept if new[0].time - reach <= e.time <= new[-1].time + reach]
    near.sort(key=lambda each: each.time)
    for each in (*near, *new):
        each.unmatched = each.error.count
    for tolerance in tolerances:
        if not tolerance.zones or new[0].zoneless:
            _match(near, new, tolerance, same_words)
        else:
            _match([each for each in near if each.zoneless], new, tolerance, same_words)
    for each in new:
        each.error = dataclasses.replace(each.error, count=each.unmatched)
    return [each for each in new if each.unmatched]


def _match(
    kept: Sequence[_Sighting],
    new: Sequence[_Sighting],
    tolerance: _Tolerance,
    same_words: bool,
) -> None:
    """Pair errors of one kind, oldest first. If both have a page, it must agree."""
    period = _ZONE_STEP if tolerance.zones else 1
    slack = sorted(range(-_ZONE_SLACK, _ZONE_SLACK + 1), key=abs) if period > 1 else [0]
    queues = collections.defaultdict[Hashable, collections.deque[_Sighting]](
        collections.deque
    )
    for old in kept:
        for page in (_page(old.error), _ANY_PAGE):
            kind = _kind(old.error, same_words)
            queues[kind, page, int(old.time) % period].append(old)
    for each in new:
        kind, own = _kind(each.error, same_words), _page(each.error)
        for page in [_ANY_PAGE] if own is None else [own, None]:
            for seconds in slack:
                key = kind, page, (int(each.time) + seconds) % period
                if queue := queues.get(key):
                    _consume(queue, each, tolerance.seconds)


def _consume(queue: collections.deque[_Sighting], new: _Sighting, reach: float) -> None:
    while queue and new.unmatched and (old := queue[0]).time <= new.time + reach:
        if old.unmatched and old.time >= new.time - reach:
            both = min(old.unmatched, new.unmatched)
            old.unmatched -= both
            new.unmatched -= both
            if both == old.error.count and not old.error.place:
                old.error = dataclasses.replace(old.error, place=new.error.place)
        else:
            queue.popleft()


def _kind(error: ErrorCount, same_words: bool) -> Hashable:
    if same_words:
        return error.component, error.severity, error.part, error.place
    # EDAC's messages call a deferred error uncorrected, and each log has its own names.
    return error.component, error.severity is Severity.CORRECTED


def _page(error: ErrorCount) -> int | None:
    address = error.place.address if error.place else None
    return None if address is None else address // PAGE_SIZE
