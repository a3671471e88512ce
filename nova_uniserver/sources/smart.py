"""The disks' own SMART counters."""

import math
from collections.abc import Sequence
from concurrent import futures

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.sources import smartctl
from nova_uniserver.sources.base import Cursor, Reading, SourceError
from nova_uniserver.sources.smartctl import Disk

_AT_ONCE = 4
_FAILING = "failing"


class SmartSource:
    name = "smart"
    components = (Component.DISK,)
    survives_reboot = True
    #: A scan and many disks take far longer than a look at sysfs.
    timeout = 3 * smartctl.TIMEOUT

    def __init__(self, settings: SourceSettings) -> None:
        self.optional = self.name not in settings.enabled
        self._settings = settings
        self._asked = -math.inf
        #: How the last look went, which stands until the next.
        self._faults: Sequence[str] = ()
        self._failure: SourceError | None = None

    def totals(self) -> Sequence[ErrorCount]:
        disks, faults = self._look()
        if faults:
            raise SourceError(faults[0])
        rows = [row for disk in disks for row in _errors(disk, {})]
        return rows or [ErrorCount(Component.DISK, Severity.CORRECTED, 0)]

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        """Rarely, since asking can itself raise a RAID controller's error count."""
        if 0 <= now - self._asked < self._settings.smart_interval:
            if self._failure:
                raise self._failure
            if cursor is not None:
                return Reading((), cursor, self._faults)
        self._asked = now
        try:
            disks, faults = self._look()
        except SourceError as error:
            self._failure = error
            raise
        # A disk that is away keeps its entry, and a new one brings its baseline.
        known, errors = dict(cursor or {}), []
        for disk in disks:
            if disk.identity in known:
                errors += _errors(disk, known[disk.identity])
            before = known.get(disk.identity, {})
            known[disk.identity] = {**before, **disk.counts, _FAILING: disk.failing}
        faults += [f"{d.label} says that it is failing" for d in disks if d.failing]
        self._faults, self._failure = faults, None
        return Reading(errors, known, faults)

    def _look(self) -> tuple[list[Disk], list[str]]:
        command = self._settings.smartctl_command
        devices = self._settings.smart_devices or smartctl.scan(command)
        with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
            calls = [pool.submit(smartctl.disk, command, each) for each in devices]
        disks, faults = dict[str, Disk](), []
        for call in calls:
            try:
                # With two paths to a disk, it is listed twice.
                if disk := call.result():
                    disks.setdefault(disk.identity, disk)
            except SourceError as error:
                faults.append(str(error))
        if len(faults) == len(calls):
            raise SourceError(faults[0])
        return list(disks.values()), faults


def _errors(disk: Disk, before: Cursor) -> list[ErrorCount]:
    """A count that falls is a new baseline, and so is one that has just appeared."""
    new = {
        severity: count - before.get(severity, count if before else 0)
        for severity, count in disk.counts.items()
    }
    if disk.failing and not before.get(_FAILING):
        new[Severity.UNCORRECTED] = max(new.get(Severity.UNCORRECTED, 0), 1)
    return [
        ErrorCount(Component.DISK, severity, count, disk.label)
        for severity, count in new.items()
        if count > 0
    ]
