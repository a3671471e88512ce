"""Tells a log's new entries from those that have been read.

Neither IDs nor times can do that: IDs start again or are renumbered, and the clock can
be set to anything. So each entry that matters is remembered by a digest of its event
and its time. A digest has no text in it, because that varies with ipmitool's release.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence

from nova_uniserver.sources.bmc.entries import Entry
from nova_uniserver.sources.bmc.log import MAX_ENTRIES

# So many digests outlast their entries, which a listing can miss while the log moves.
_ABSENT = 64
# Seconds. The offsets of all time zones are multiples of it.
_ZONE_STEP = 900

#: For each way to make a digest, how often each digest was seen. JSON.
Seen = Mapping[str, Mapping[str, int]]


def advance(seen: Seen, entries: Sequence[Entry]) -> tuple[list[Entry], Seen]:
    """Return the new entries, each with its new repeats, and what to remember."""
    entries = [each for each in entries if each.event]
    new = _unseen(seen.get("time", {}), entries, _by_time)
    # After a change of the time zone the times differ, but the IDs still fit. A few
    # can also fit by chance, in a log that was cleared.
    by_id = _unseen(seen.get("id", {}), entries, _by_id)
    if 2 * (len(new) - len(by_id)) > min(len(entries), len(seen.get("id", {})), 4):
        new = by_id
    after = {
        name: _remember(seen.get(name, {}), entries, digest, forget=bool(new))
        for name, digest in (("time", _by_time), ("id", _by_id))
    }
    return new, after


def _unseen(
    seen: Mapping[str, int], entries: Sequence[Entry], digest: Callable[[Entry], str]
) -> list[Entry]:
    left, new = collections.Counter(seen), []
    for entry in entries:
        known = min(left[key := digest(entry)], entry.count)
        left[key] -= known
        if known < entry.count:
            new.append(dataclasses.replace(entry, count=entry.count - known))
    return new


def _remember(
    seen: Mapping[str, int],
    entries: Sequence[Entry],
    digest: Callable[[Entry], str],
    *,
    forget: bool,
) -> dict[str, int]:
    """Return the digests to keep. A BMC that restarts can show an empty log."""
    present = collections.Counter[str]()
    for entry in entries:
        present[digest(entry)] += entry.count
    absent = [key for key in seen if key not in present]
    kept = absent[-(_ABSENT if forget else MAX_ENTRIES) :]
    return {key: seen[key] for key in kept} | present


def _by_time(entry: Entry) -> str:
    return _by_id(entry) if entry.time is None else _digest(entry, entry.time)


def _by_id(entry: Entry) -> str:
    if entry.time is None:
        return _digest(entry, f"{entry.id} {entry.uptime}")
    return _digest(entry, f"{entry.id} {entry.time % _ZONE_STEP}")


def _digest(entry: Entry, mark: object) -> str:
    text = f"{entry.event} {entry.asserted} {mark}"
    return hashlib.blake2s(text.encode(), digest_size=5).hexdigest()
