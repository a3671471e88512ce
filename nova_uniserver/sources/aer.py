"""The kernel's counters of PCIe Advanced Error Reporting."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Severity
from nova_uniserver.sources import pcie, sysfs
from nova_uniserver.sources.base import (
    Cursor,
    NothingToRead,
    Reading,
    SourceError,
    add_up,
)
from nova_uniserver.sources.pcie import GuestAccess

# A root port's aer_rootport_total_* files repeat what its children count here.
_FILES = {
    "aer_dev_correctable": Severity.CORRECTED,
    "aer_dev_nonfatal": Severity.UNCORRECTED,
    "aer_dev_fatal": Severity.UNCORRECTED,
}
# In the cursor, beside each file's total.
_KINDS, _ACCESS, _DOUBTFUL = "(kinds)", "(access)", "(doubtful)"


@dataclasses.dataclass(frozen=True)
class _Counts:
    """One file's numbers. One report adds 1 to the total, and to each of its kinds."""

    total: int
    #: Without zeros. None if only the total is known.
    kinds: Mapping[str, int] | None


_ZERO = _Counts(0, {})


class AerSource:
    name = "aer"
    components = (Component.PCIE,)
    survives_reboot = False
    overlaps = True
    reads_files = True

    def __init__(self, settings: SourceSettings) -> None:
        self.optional = self.name not in settings.enabled
        self._sysfs = settings.sysfs_root
        self._root = settings.sysfs_root / "bus/pci/devices"
        #: What the last read has seen, and the reading for as long as that stays.
        self._idle: tuple[object, Reading] | None = None

    def totals(self) -> Sequence[ErrorCount]:
        access = pcie.greater_access({}, pcie.guest_access(self._sysfs))
        rows = add_up(
            _errors(file, _ZERO, _counts(file), access) for file in self._files()
        )
        quiet = [ErrorCount(Component.PCIE, Severity.CORRECTED, 0)]
        return [each for each in rows if each.count] or quiet

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        # Parsing each device's files would be most of a healthy host's work.
        reached = pcie.guest_access(self._sysfs)
        seen = sysfs.snapshot(self._root, _FILES), reached
        if self._idle and (self._idle[0], self._idle[1].cursor) == (seen, cursor):
            return self._idle[1]
        reading = self._compare(cursor, reached)
        self._idle = seen, dataclasses.replace(reading, errors=())
        return reading

    def _compare(self, cursor: Cursor | None, reached: Mapping[str, int]) -> Reading:
        files, errors, faults, last = self._files(), [], [], cursor or {}
        access = pcie.greater_access(last.get(_ACCESS, {}), reached)
        doubtful = set(last.get(_DOUBTFUL, ())) & set(reached)
        kept: dict[str, _Counts | None] = {}
        for file in files:
            key = str(file.relative_to(self._root))
            kept[key] = before = _last_counts(cursor, key)
            try:
                kept[key] = counts = _counts(file)
            except SourceError as error:
                faults.append(str(error))
                continue
            if before is not None:
                errors.append(new := _errors(file, before, counts, access))
                if new.count < _errors(file, before, counts, {}).count:
                    doubtful.add(new.part)
        if len(faults) == len(files):
            raise SourceError(faults[0])
        after = {
            **{key: c and c.total for key, c in kept.items() if c != _ZERO},
            _KINDS: {key: c.kinds for key, c in kept.items() if c and c != _ZERO},
            _ACCESS: reached,
            _DOUBTFUL: sorted(doubtful),
        }
        detail = (
            "it has PCIe errors that do not count against the host, because a guest "
            "can cause them"
        )
        conditions = [
            Condition(Component.PCIE, "passthrough_errors", part, False, detail)
            for part in sorted(doubtful)
        ]
        return Reading([e for e in errors if e.count], after, faults, conditions)

    def _files(self) -> list[Path]:
        files = (each / name for each in sysfs.entries(self._root) for name in _FILES)
        if found := [each for each in files if each.exists()]:
            return found
        raise NothingToRead(
            f"no device in {self._root} has AER counters: none supports AER, the "
            "kernel is older than 4.19, or the firmware keeps the errors to itself; "
            "give the operating system control of AER in the firmware's setup"
        )


def _last_counts(cursor: Cursor | None, key: str) -> _Counts | None:
    """Return a file's last numbers, or None if it has never been readable.

    A device's counters start at zero when it is plugged in or rescanned.
    """
    if cursor is None or cursor.get(key, 0) is None:
        return None
    if key not in cursor:
        return _ZERO
    return _Counts(cursor[key], cursor.get(_KINDS, {}).get(key))


def _errors(
    file: Path, before: _Counts, now: _Counts, access: Mapping[str, GuestAccess]
) -> ErrorCount:
    """Return the fewest new reports that must have come from the hardware."""
    severity, device = _FILES[file.name], file.parent.name
    reach = access.get(device, GuestAccess.NONE)
    corrected = severity is Severity.CORRECTED

    def counts(kind: str) -> bool:
        return pcie.is_hardware_error(kind, reach, corrected=corrected)

    reports = max(0, now.total - before.total)
    new = {
        kind: max(0, count - (before.kinds or {}).get(kind, 0))
        for kind, count in (now.kinds or {}).items()
    }
    by_guests = sum(count for kind, count in new.items() if not counts(kind))
    rest = reports - by_guests if counts("") else 0
    # Without the last poll's kinds, a kind's count may be old.
    certain = [
        n for kind, n in new.items() if counts(kind) and before.kinds is not None
    ]
    count = min(reports, max(0, rest, *certain))
    return ErrorCount(Component.PCIE, severity, count, device)


def _counts(file: Path) -> _Counts:
    rows = [line.strip().rpartition(" ") for line in sysfs.text(file).splitlines()]
    numbers = {name: sysfs.number(file, word, 2**64) for name, _, word in rows if name}
    for name in numbers:
        if name.startswith("TOTAL_ERR_"):
            total = numbers.pop(name)
            return _Counts(total, {kind: n for kind, n in numbers.items() if n})
    raise SourceError(f"{file}: has no line TOTAL_ERR_*")
