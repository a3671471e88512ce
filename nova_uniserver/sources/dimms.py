"""Notices a replaced DIMM by the serial numbers in the firmware's SMBIOS table.

Only root can read that table, but udev copies its memory devices into a database that
every user can read. The table changes only at a boot, so it is read once.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import ErrorCount
from nova_uniserver.sources.base import Cursor, NothingToRead, Reading, SourceError

_PROPERTY = re.compile(r"^E:MEMORY_DEVICE_(\d+)_(\w+)=(.*)$", re.MULTILINE)
_MAX_BYTES = 4 * 2**20
# EDAC_MC_LABEL_LEN in the kernel.
_LABEL_LENGTH = 31
# A module's serial number is four bytes of its SPD, which firmware prints in
# hexadecimal, at times after the maker's code and the date. All else is a placeholder.
_SERIAL = re.compile(r"(0X)?[0-9A-F-]*(?P<own>[0-9A-F]{8})")
_PLACEHOLDER = re.compile(r"(..)\1{3}|0{6}..|0?1234567.?|0[01]0[12]0[23]0[34]")
# What udev writes for a string that the table lacks.
_NO_TEXT = ("Not Specified", "<BAD INDEX>")
# In the cursor: each slot's last serial number, and the slots whose DIMM has none.
_SERIALS, _UNKNOWN = "serials", "unknown"


@dataclasses.dataclass(frozen=True)
class _Slot:
    bank: str
    locator: str
    #: Empty if it is a placeholder.
    serial: str
    #: False also for a DIMM that the firmware has disabled.
    filled: bool

    @property
    def label(self) -> str:
        """Return the name that ghes_edac gives it."""
        return f"{self.bank} {self.locator}".strip()

    @property
    def names(self) -> list[str]:
        """Return each name that a source may know it by, the plainest first."""
        label = self.label
        found = [self.locator, label, label[:_LABEL_LENGTH].strip()]
        if plain := re.fullmatch(r"(?:DIMM[ _]?)?([A-Z]\d+)", self.locator):
            prefixes = "", "DIMM", "DIMM_", "DIMM ", "DIMM.Socket."
            found += [prefix + plain[1] for prefix in prefixes]
        elif board := re.fullmatch(r"P(\d)[-_ ](DIMM[A-Z]\d)", self.locator):
            found += [f"P{board[1]}-{board[2]}", f"{board[2]}(CPU{board[1]})"]
        elif numbers := re.fullmatch(r"PROC +(\d+) DIMM +(\d+)", self.locator):
            units = "Processor {},", "Processor {}", "CPU {}"
            found += [f"{e.format(numbers[1])} DIMM {numbers[2]}" for e in units]
        return list(dict.fromkeys(filter(None, found)))


class DimmSource:
    name = "dimms"
    components = ()
    survives_reboot = True

    def __init__(self, settings: SourceSettings) -> None:
        self.optional = self.name not in settings.enabled
        self._path = settings.sysfs_root.parent / "run/udev/data/+dmi:id"
        self._slots: Sequence[_Slot] = ()
        self._last: Reading | None = None

    def totals(self) -> Sequence[ErrorCount]:
        return ()

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        if self._last and cursor == self._last.cursor:
            return self._last
        self._slots = self._slots or _read_slots(self._path)
        reading = _compare(self._slots, cursor or {})
        self._last = dataclasses.replace(reading, replaced=())
        return reading


def _read_slots(path: Path) -> list[_Slot]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise NothingToRead(f"udev has not written {path}") from None
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise SourceError(f"{path} is larger than {_MAX_BYTES} bytes")
    devices = collections.defaultdict[str, dict[str, str]](dict)
    for number, key, value in _PROPERTY.findall(data.decode(errors="replace")):
        if value.strip() not in _NO_TEXT:
            devices[number][key] = value.strip()
    if not devices:
        raise NothingToRead(f"{path} lists no memory device")
    return [
        _Slot(
            each.get("BANK_LOCATOR", ""),
            each.get("LOCATOR", ""),
            _serial(each.get("SERIAL_NUMBER", "")),
            each.get("PRESENT") != "0",
        )
        for each in devices.values()
    ]


def _serial(text: str) -> str:
    found = _SERIAL.fullmatch(text.upper())
    return found[0] if found and not _PLACEHOLDER.fullmatch(found["own"]) else ""


def _compare(slots: Sequence[_Slot], cursor: Cursor) -> Reading:
    """Return the reading, in which a slot is replaced only if its old DIMM has left."""
    before: Mapping[str, str] = cursor.get(_SERIALS, {})
    names = _unique(name for each in slots for name in each.names)
    serials = _unique(each.serial for each in slots if each.filled) - {""}
    known = [s for s in slots if s.filled and s.serial in serials and s.label in names]
    unknown = sorted(
        {each.label for each in slots if each.filled and each not in known}
    )
    gone = set(before.values()) - {each.serial for each in slots}
    # The old DIMM may be the one that no longer shows a serial number.
    hidden = not set(unknown) <= set(cursor.get(_UNKNOWN, ()))
    # New firmware may print all serial numbers in another way.
    all_new = len(before) > 1 and gone == set(before.values())
    changed = (
        [] if hidden or all_new else [s for s in known if before.get(s.label) in gone]
    )
    last = {**before, **{each.label: each.serial for each in known}}
    return Reading(
        errors=(),
        cursor={_SERIALS: last, _UNKNOWN: unknown},
        watches=(),
        replaced=[name for each in changed for name in each.names if name in names],
        serials={n: each.serial for each in known for n in each.names if n in names},
    )


def _unique(values: Iterable[str]) -> set[str]:
    return {value for value, n in collections.Counter(values).items() if n == 1}
