"""The kernel's counters of PCIe Advanced Error Reporting."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.sources import sysfs
from nova_uniserver.sources.base import (
    Cursor,
    NothingToRead,
    Reading,
    SourceError,
    add_up,
)

# A root port's aer_rootport_total_* files repeat what its children count here.
_FILES = {
    "aer_dev_correctable": Severity.CORRECTED,
    "aer_dev_nonfatal": Severity.UNCORRECTED,
    "aer_dev_fatal": Severity.UNCORRECTED,
}


class AerSource:
    name = "aer"
    components = (Component.PCIE,)
    survives_reboot = False
    overlaps = True
    reads_files = True

    def __init__(self, settings: SourceSettings) -> None:
        self.optional = self.name not in settings.enabled
        self._root = settings.sysfs_root / "bus/pci/devices"

    def totals(self) -> Sequence[ErrorCount]:
        rows = add_up(_errors(file, _total(file)) for file in self._files())
        quiet = [ErrorCount(Component.PCIE, Severity.CORRECTED, 0)]
        return [each for each in rows if each.count] or quiet

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        """A device's counters start at zero when it is plugged in or rescanned."""
        files, counts, errors, faults = self._files(), {}, [], []
        for file in files:
            key = str(file.relative_to(self._root))
            # None stands for a counter that has never been readable.
            before = None if cursor is None else cursor.get(key, 0)
            try:
                count: int | None = _total(file)
            except SourceError as error:
                faults.append(str(error))
                count = before
            if count != 0:
                counts[key] = count
            if count is not None and before is not None and count > before:
                errors.append(_errors(file, count - before))
        if len(faults) == len(files):
            raise SourceError(faults[0])
        return Reading(errors, counts, faults)

    def _files(self) -> list[Path]:
        if found := list(self._discover()):
            return found
        raise NothingToRead(
            f"no device in {self._root} has AER counters: none supports AER, the "
            "kernel is older than 4.19, or the firmware keeps the errors to itself"
        )

    def _discover(self) -> Iterator[Path]:
        for device in sysfs.entries(self._root):
            yield from (device / name for name in _FILES if (device / name).exists())


def _errors(file: Path, count: int) -> ErrorCount:
    return ErrorCount(Component.PCIE, _FILES[file.name], count, file.parent.name)


def _total(file: Path) -> int:
    """One report can set several of the other lines."""
    for line in sysfs.text(file).splitlines():
        if line.startswith("TOTAL_ERR_"):
            return sysfs.number(file, line.split()[-1], 2**64)
    raise SourceError(f"{file}: has no line TOTAL_ERR_*")
