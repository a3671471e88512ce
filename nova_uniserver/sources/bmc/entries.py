"""Tells what an entry of a BMC's event log means.

IPMI fixes the names of its events, and vendors write their own sentences for Redfish.
Both use few words for one event, so one table of patterns serves both.
"""

import dataclasses
import enum
import re
from collections.abc import Iterable

from nova_uniserver.policy.errors import (
    Component,
    DatedError,
    ErrorCount,
    Place,
    Severity,
)
from nova_uniserver.sources import places

#: Characters of an entry that are read.
MAX_TEXT = 1024
#: In IPMI, a smaller timestamp counts the seconds since the BMC's start.
CLOCK_IS_SET = 0x20000000


class Event(enum.StrEnum):
    MEMORY_CORRECTED = enum.auto()
    MEMORY_UNCORRECTED = enum.auto()
    MEMORY_THRESHOLD = enum.auto()
    LOGGING_LIMIT = enum.auto()
    LOGGING_DISABLED = enum.auto()
    CPU_CORRECTED = enum.auto()
    CPU_UNCORRECTED = enum.auto()
    PCIE_CORRECTED = enum.auto()
    PCIE_UNCORRECTED = enum.auto()
    POWER_REDUNDANT = enum.auto()
    POWER_NOT_REDUNDANT = enum.auto()
    COOLING_REDUNDANT = enum.auto()
    COOLING_NOT_REDUNDANT = enum.auto()
    COOLING_INSUFFICIENT = enum.auto()
    COOLING_SUFFICIENT = enum.auto()
    POWER_LOST = enum.auto()
    POWER_OFF = enum.auto()
    WATCHDOG = enum.auto()
    THERMAL_TRIP = enum.auto()
    OS_STOP = enum.auto()
    NMI = enum.auto()


_ERRORS = {
    Event.MEMORY_CORRECTED: (Component.MEMORY, Severity.CORRECTED),
    Event.MEMORY_THRESHOLD: (Component.MEMORY, Severity.CORRECTED),
    Event.MEMORY_UNCORRECTED: (Component.MEMORY, Severity.UNCORRECTED),
    Event.CPU_CORRECTED: (Component.CPU, Severity.CORRECTED),
    Event.CPU_UNCORRECTED: (Component.CPU, Severity.UNCORRECTED),
    Event.PCIE_CORRECTED: (Component.PCIE, Severity.CORRECTED),
    Event.PCIE_UNCORRECTED: (Component.PCIE, Severity.UNCORRECTED),
}
_CRASH_CAUSES = {
    Event.MEMORY_UNCORRECTED: "an uncorrected memory error",
    Event.CPU_UNCORRECTED: "a machine check or an internal error of a CPU",
    Event.PCIE_UNCORRECTED: "an uncorrected PCIe error",
    Event.POWER_LOST: "a loss of power",
    Event.POWER_OFF: "that the power was switched off",
    Event.WATCHDOG: "that the watchdog expired",
    Event.THERMAL_TRIP: "a thermal trip",
    Event.OS_STOP: "a critical stop of the operating system",
    Event.NMI: "a non-maskable interrupt",
}

_MEMORY = r"memory|dimm|\becc\b"
_CPU = r"processor|\bcpu|machine ch|\bmce\b"
_PCIE = r"\bpci|critical interrupt|\bbus\b"
_COOLING = r"\bfans?\b|cooling"
_POWER = r"power|\bpsu?\d*\b"
_CORRECTED = r"\bcorrect(able|ed)\b"
_UNCORRECTED = r"\b(un|non-?)correct(able|ed)\b"
_NOT_REDUNDANT = (
    r"redundancy (is |has been )?(lost|degraded)|no[nt][- ]redundant|lost redundancy"
)
_REDUNDANT = r"(fully|are|is) redundant|redundancy (is |has been )?(regained|restored)"
_FAULT = r"transition to (non-)?(critical|recoverable)|predictive failure"

# The first row applies whose subject is in the sensor or the text, and whose second
# pattern is in the text.
_RULES: tuple[tuple[str, str, Event | None], ...] = (
    ("", r"self-heal|post.package repair", None),
    # A guest or a driver can cause these on a healthy card.
    (_PCIE, r"unsupported request|completer abort|advisory|acs violation", None),
    (_PCIE, r"header log overflow|link bw changed", None),
    ("", r"all event logging (is )?disabled", Event.LOGGING_DISABLED),
    (_MEMORY, r"logging (limit|(is )?disabled)", Event.LOGGING_LIMIT),
    ("", r"therm(al )?trip|critical overtemp|thermal shutdown", Event.THERMAL_TRIP),
    ("^temperature", r"upper non-recoverable going high", Event.THERMAL_TRIP),
    ("", rf"{_UNCORRECTED} (ecc|memory)|multi-bit", Event.MEMORY_UNCORRECTED),
    ("^memory", r"^parity|parity error|scrub fail", Event.MEMORY_UNCORRECTED),
    ("", r"\b(ierr|caterr|mcerr)\b", Event.CPU_UNCORRECTED),
    (r"\b(ierr|caterr)\b", r"^state asserted", Event.CPU_UNCORRECTED),
    ("", rf"{_CORRECTED} machine check", Event.CPU_CORRECTED),
    ("", r"machine check (error|exception)", Event.CPU_UNCORRECTED),
    (r"machine ch", r"transition to non-recoverable", Event.CPU_UNCORRECTED),
    ("", r"\bnmi\b", Event.NMI),
    (_PCIE, rf"{_UNCORRECTED}|\bfatal\b|\b[ps]err\b|parity", Event.PCIE_UNCORRECTED),
    (_PCIE, _CORRECTED, Event.PCIE_CORRECTED),
    (_MEMORY, _UNCORRECTED, Event.MEMORY_UNCORRECTED),
    (
        _MEMORY,
        rf"{_CORRECTED}.*(rate|threshold|limit) (exceeded|reached)|pfa threshold",
        Event.MEMORY_THRESHOLD,
    ),
    (r"^memory.*\becc\b", _FAULT, Event.MEMORY_THRESHOLD),
    (_MEMORY, _CORRECTED, Event.MEMORY_CORRECTED),
    (_CPU, _UNCORRECTED, Event.CPU_UNCORRECTED),
    (_CPU, _CORRECTED, Event.CPU_CORRECTED),
    (_COOLING, r"sufficient (resources )?from insufficient", Event.COOLING_SUFFICIENT),
    (_COOLING, r"insufficient resources", Event.COOLING_INSUFFICIENT),
    (_COOLING, _NOT_REDUNDANT, Event.COOLING_NOT_REDUNDANT),
    (_COOLING, _REDUNDANT, Event.COOLING_REDUNDANT),
    (_POWER, _NOT_REDUNDANT, Event.POWER_NOT_REDUNDANT),
    (_POWER, _REDUNDANT, Event.POWER_REDUNDANT),
    (_POWER, r"\bac lost|input.* lost|lost input|power (loss|lost)", Event.POWER_LOST),
    ("^power unit", r"failure detected|(240va|interlock) power", Event.POWER_LOST),
    ("^power unit", r"power (off|cycle)", Event.POWER_OFF),
    ("watchdog", r"expired|hard reset|power (down|cycle)|reset the", Event.WATCHDOG),
    ("", r"critical stop|kernel panic", Event.OS_STOP),
)
_COMPILED = [(re.compile(a), re.compile(b), event) for a, b, event in _RULES]

_DIMM = re.compile(
    r"Socket=\w+ Channel=\w+ DIMM=\w+"
    r"|(Processor|Board|CPU) \d+,? (Memory Module|DIMM) \d+"
    r"|Memory Module \d+"
    r"|(Card \w ?)?(Bank \d+ ?)?(\b(P|CPU)\d+[-_ ]?)?"
    r"DIMM(\.Socket\.| number | slot |[-_ ])?([A-Z]{0,2}\d+[A-Z]?\d*|[A-Z]\b)"
    r"(, ?DIMM_?[A-Z]?\d+)*( ?\((CPU|P)\w+\))?"
    r"|\bCPU\d+_[A-Z]\d+"
)
_NAMES = {
    Component.MEMORY: _DIMM,
    Component.CPU: re.compile(r"\b(CPU|Processor) ?\d+"),
    Component.PCIE: re.compile(
        r"bus[:= ]*\w+,? device[:= ]*\w+,? function[:= ]*\w+|\bslot[: ]*\d+", re.I
    ),
}
_FIELD = re.compile(
    r"\b(rank|bank ?group|bank|row|col(?:umn)?)(?: ?address)?[:= ]+"
    r"(0x[0-9a-f]{1,16}|\d{1,18})\b",
    re.I,
)
# The host retires this page. Any other address may count within a channel or a rank,
# and a number without a prefix may be hexadecimal. An apostrophe can split it.
_ADDRESS = re.compile(
    r"\b(?:physical|system) ?address[:= ]+0x([0-9a-f]{8}'[0-9a-f]{8}|[0-9a-f]{1,16})"
    r"(?![\w'])",
    re.I,
)


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    id: str
    #: By the BMC's clock, which may be wrong. None if that was not set.
    time: float | None
    #: None if the entry says nothing about the host's health.
    event: Event | None
    #: False if the entry says that the event is over.
    asserted: bool = True
    part: str = ""
    place: Place | None = None
    #: Some logs count an event's repeats in one entry.
    count: int = 1
    #: What the log has in place of a time, if its clock was not set.
    uptime: str = ""

    @property
    def error(self) -> ErrorCount | None:
        if not self.asserted or self.event not in _ERRORS:
            return None
        return ErrorCount(*_ERRORS[self.event], self.count, self.part, self.place)

    @property
    def crash_cause(self) -> str:
        """Return the entry as a clause if its event can end a host, or else ""."""
        if not self.asserted or self.event not in _CRASH_CAUSES:
            return ""
        where = f" ({self.part})" if self.part else ""
        return f"the BMC logged {_CRASH_CAUSES[self.event]}{where}"


def interpret(
    id: str, time: float | None, sensor: str, text: str, *, asserted: bool
) -> Entry:
    """Return the entry for a sensor, given as its type and name, and its message."""
    sensor, text = (" ".join(each[:MAX_TEXT].split()) for each in (sensor, text))
    said, whole = text.lower(), f"{sensor} {text}".lower().strip()
    matches = (
        e for about, says, e in _COMPILED if says.search(said) and about.search(whole)
    )
    if not (event := next(matches, None)):
        return Entry(id, time, None)
    component = _ERRORS[event][0] if event in _ERRORS else None
    names = _DIMM if event is Event.LOGGING_LIMIT else component and _NAMES[component]
    named = (names.search(text) or names.search(sensor)) if names else None
    place = _place(text) if component is Component.MEMORY else None
    return Entry(id, time, event, asserted, named[0] if named else sensor, place)


def dated_errors(entries: Iterable[Entry]) -> list[DatedError]:
    return [DatedError(each.time, error) for each in entries if (error := each.error)]


def _place(text: str) -> Place | None:
    """Return the place in a message. Dell's "Bank 2DIMM A" is a slot, and no place."""
    fields = {
        name.lower().replace(" ", ""): int(value, 16 if "x" in value.lower() else 10)
        for name, value in _FIELD.findall(_DIMM.sub("", text))
    }
    levels = [each for each in ("rank", "bankgroup", "bank") if each in fields]
    address = _ADDRESS.search(text)
    place = Place(
        " ".join(f"{each} {fields[each]}" for each in levels),
        fields.get("row"),
        fields.get("column", fields.get("col")),
        places.physical(address and int(address[1].replace("'", ""), 16)),
    )
    return None if place == Place() else place
