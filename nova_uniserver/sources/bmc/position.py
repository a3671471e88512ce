"""Tells a log's new entries from those that have been read.

Neither IDs nor times can do that: IDs start again or are renumbered, and the clock can
be set to anything. So each entry that matters is remembered by a digest of its event
and its time. A digest has no text in it, because that varies with ipmitool's release.
"""

import base64
import collections
import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nova_uniserver.sources.bmc.entries import Entry
from nova_uniserver.sources.bmc.log import MAX_ENTRIES

# So many digests outlast their entries, which a listing can miss while the log moves.
_ABSENT = 64
# Seconds. The offsets of all time zones are multiples of it.
_ZONE_STEP = 900
# A digest, and how often it was seen if more than once. Base 85 has no brackets.
_PACKED = re.compile(r"(.{5})(?:\[(\d+)\])?")

#: For each way to make a digest, the digests in one string, oldest first. Also the
#: index, ID and time of the last dated entry. JSON.
Seen = Mapping[str, Any]


def advance(seen: Seen, entries: Sequence[Entry]) -> tuple[list[Entry], Seen]:
    """Return the new entries, each with its new repeats, and what to remember."""
    listed = _listed_before(seen.get("last"), entries)
    dated = [[n, each.id, each.time] for n, each in enumerate(entries) if each.time]
    entries = [each for each in entries if each.event]
    times = _unpack(seen.get("time", ""))
    times |= {k: n for k, n in _counts(listed, _by_time).items() if k not in times}
    ids = _unpack(seen.get("id", ""))
    new = _unseen(times, entries, _by_time)
    # After a change of the time zone the times differ, but the IDs still fit. A few
    # can also fit by chance, in a log that was cleared.
    by_id = _unseen(ids, entries, _by_id)
    if 2 * (len(new) - len(by_id)) > min(len(entries), len(ids), 4):
        new = by_id
    return new, {
        "time": _pack(_remember(times, entries, _by_time, forget=bool(new))),
        "id": _pack(_remember(ids, entries, _by_id, forget=bool(new))),
        "last": dated[-1] if dated else seen.get("last"),
    }


def _listed_before(last: Sequence[Any] | None, entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries that were in the last listing, whatever they meant then.

    New firmware can reword an old entry, and ipmitool can miss a sensor's name. A
    deassertion is left out, since iLO ends a condition by marking its old entry.
    """
    index, id, time = last or (-1, "", 0)
    for n, entry in enumerate(entries[: index + 1]):
        if (entry.id, entry.time) == (id, time):
            earlier = (each for each in entries[: n + 1] if (each.time or 0) <= time)
            return [each for each in earlier if each.event and each.asserted]
    return []


def _counts(
    entries: Sequence[Entry], digest: Callable[[Entry], str]
) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    for entry in entries:
        counts[digest(entry)] += entry.count
    return counts


def _pack(counts: Mapping[str, int]) -> str:
    return "".join(key if n == 1 else f"{key}[{n}]" for key, n in counts.items())


def _unpack(text: str) -> dict[str, int]:
    return {key: int(n or 1) for key, n in _PACKED.findall(text)}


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
    present = _counts(entries, digest)
    absent = [key for key in seen if key not in present]
    room = 0 if forget else MAX_ENTRIES - len(present)
    kept = absent[-max(_ABSENT, room) :]
    return {key: seen[key] for key in kept} | present


def _by_time(entry: Entry) -> str:
    return _by_id(entry) if entry.time is None else _digest(entry, entry.time)


def _by_id(entry: Entry) -> str:
    if entry.time is None:
        return _digest(entry, f"{entry.id} {entry.uptime}")
    return _digest(entry, f"{entry.id} {entry.time % _ZONE_STEP}")


def _digest(entry: Entry, mark: object) -> str:
    text = f"{entry.event} {entry.asserted} {mark}"
    digest = hashlib.blake2s(text.encode(), digest_size=4).digest()
    return base64.b85encode(digest).decode()
