"""Decodes Redfish's LogEntry resources."""

import dataclasses
import datetime
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nova_uniserver.policy.errors import DatedError
from nova_uniserver.sources.bmc import entries
from nova_uniserver.sources.bmc.entries import Entry, Event

_MAX_COUNT = 10**6
_OVER = re.compile(r"\bde-?assert|has recovered|is no longer asserted", re.I)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_BEGIN_A_CONDITION = (
    Event.POWER_NOT_REDUNDANT,
    Event.COOLING_NOT_REDUNDANT,
    Event.COOLING_INSUFFICIENT,
    Event.LOGGING_LIMIT,
    Event.MEMORY_THRESHOLD,
)


def members(document: object) -> list[Mapping[str, Any]]:
    """Return the entries of a collection, of a list of either, or one entry itself."""
    found = []
    for each in document if isinstance(document, list) else [document]:
        if isinstance(each, Mapping):
            # iLO 4 has only links in Members.
            inner = each.get("Items", each.get("Members", [each]))
            found += inner if isinstance(inner, list) else []
    return [each for each in found if isinstance(each, Mapping)]


def parse(document: object) -> list[Entry]:
    """Return the entries in decoded JSON, oldest first. Bare links are skipped."""
    found = [_entry(each) for each in members(document) if has_content(each)]
    # Redfish fixes no order. IDs tell it better than a clock that may have been set.
    if all(re.fullmatch(r"[0-9]{1,18}", each.id) for each in found):
        return sorted(found, key=lambda each: int(each.id))
    return sorted(found, key=lambda each: each.time or 0)


def has_content(member: Mapping[str, Any]) -> bool:
    return any(name in member for name in ("Message", "MessageId", "EntryCode"))


def dated_errors(document: object) -> list[DatedError]:
    return entries.dated_errors(parse(document))


def _entry(member: Mapping[str, Any]) -> Entry:
    code, kind = _text(member.get("EntryCode")), _text(member.get("SensorType"))
    # OpenBMC's MessageId spells the event, as in OpenBMC.0.1.MemoryECCCorrectable.
    name = _WORD_START.sub(" ", _text(member.get("MessageId")).rpartition(".")[2])
    message = _text(member.get("Message")) or name.replace("ECC", "ECC ")
    number = member.get("SensorNumber")
    sensor = f"{kind} #{number:#04x}" if kind and isinstance(number, int) else kind
    created = _text(member.get("Created")) or _text(member.get("EventTimestamp"))
    entry = entries.interpret(
        _text(member.get("Id")),
        _time(created),
        sensor,
        f"{message} {code}",
        asserted=not _OVER.search(f"{code} {message}"),
    )
    if entry.time is None:
        entry = dataclasses.replace(entry, uptime=created)
    hpe = _first_mapping(member.get("Oem"), ("Hpe", "Hp"))
    if isinstance(count := hpe.get("Count"), int) and count > 1:
        entry = dataclasses.replace(entry, count=min(count, _MAX_COUNT))
    # iLO logs no end of a condition. It marks the entry that began it.
    if hpe.get("Repaired") is True and entry.event in _BEGIN_A_CONDITION:
        entry = dataclasses.replace(entry, asserted=False)
    return entry


def _first_mapping(parent: object, names: Iterable[str]) -> Mapping[str, Any]:
    found = (parent.get(name) for name in names) if isinstance(parent, Mapping) else ()
    return next((each for each in found if isinstance(each, Mapping)), {})


def _text(value: object) -> str:
    """Return a property as text. iDRAC 7 and 8 write [{"Member": "Assert"}]."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = value[0].get("Member")
    text = str(value)[: entries.MAX_TEXT] if isinstance(value, str | int) else ""
    return text.encode(errors="replace").decode()


def _time(text: str) -> float | None:
    try:
        moment = datetime.datetime.fromisoformat(text)
        time = moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    except (ValueError, OverflowError):
        return None
    return time if time >= entries.CLOCK_IS_SET else None
