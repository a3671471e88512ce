"""Samples the latency of the local disks, and keeps each disk's history in a file."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from nova_uniserver import clock
from nova_uniserver.compat import threads
from nova_uniserver.compute import files
from nova_uniserver.policy.errors import Component, Condition
from nova_uniserver.policy.health import latency
from nova_uniserver.policy.health.latency import Counters, DiskHistory, Sample
from nova_uniserver.policy.recovery.storage import StorageSettings
from nova_uniserver.sources import sysfs

#: The rounds in a window.
WINDOW = 60
# A virtual device, or one behind iSCSI or Fibre Channel, is no local disk.
_NOT_LOCAL = re.compile(r"/virtual/(?!nvme-subsystem/)|/session\d|/rport-")
_IDENTITIES = ("wwid", "device/wwid", "device/serial", "serial")


@dataclasses.dataclass(frozen=True)
class _Stored:
    #: By each disk's identity, since its name can change at a boot.
    disks: Mapping[str, DiskHistory] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _LocalDisk:
    name: str
    stat: Path
    last: tuple[float, Counters] | None = None
    window: list[Sample] = dataclasses.field(default_factory=list)


class LatencyWatch:
    def __init__(self, sysfs_root: Path, path: Path, settings: StorageSettings) -> None:
        self._block, self._path, self._settings = sysfs_root / "block", path, settings
        self._histories = dict((files.load(path, _Stored) or _Stored()).disks)
        self._disks: dict[str, _LocalDisk] = {}
        self._rounds, self._reset = 0, False
        #: One for each slow disk. The host keeps its state.
        self.conditions: tuple[Condition, ...] = ()

    def reset(self) -> None:
        """Let each slow disk begin a new history, at the next round."""
        self._reset, self.conditions = True, ()

    def run(self) -> float:
        """Sample each disk once. Return the seconds until the next round."""
        before, (reset, self._reset) = self._histories, (self._reset, False)
        histories = {k: h for k, h in before.items() if not (reset and h.slow)}
        if self._rounds % WINDOW == 0:
            for key, disk in self._disks.items():
                if disk.window:
                    history, factor = (
                        histories.get(key),
                        self._settings.slow_disk_factor,
                    )
                    histories[key] = latency.judge(
                        history or DiskHistory(), disk.window, factor
                    )
            self._disks = self._find_disks()
            histories = {k: each for k, each in histories.items() if k in self._disks}
        self._rounds, self._histories = self._rounds + 1, histories
        for disk in self._disks.values():
            _sample(disk)
        self.conditions = tuple(
            self._condition(key, each) for key, each in histories.items() if each.slow
        )
        if histories != before:
            # The file may be on a store that hangs.
            threads.in_a_real_thread(lambda: files.save(self._path, _Stored(histories)))
        return self._settings.probe_interval

    def _find_disks(self) -> dict[str, _LocalDisk]:
        found = {}
        for folder in sysfs.entries(self._block):
            hidden = sysfs.text_or_empty(folder / "hidden") == "1"
            fabric = any(
                sysfs.text_or_empty(each) != "pcie"
                for each in folder.glob("device/nvme*/transport")
            )
            if not (hidden or fabric or _NOT_LOCAL.search(str(folder.resolve()))):
                names = (sysfs.text_or_empty(folder / each) for each in _IDENTITIES)
                key = " ".join(next(filter(None, names), folder.name).split())
                last = self._disks[key].last if key in self._disks else None
                found[key] = _LocalDisk(folder.name, folder / "stat", last)
        return found

    def _condition(self, key: str, history: DiskHistory) -> Condition:
        name = self._disks[key].name
        part = f"/dev/{name}" if key == name else f"/dev/{name} ({key})"
        detail = (
            f"its tail latency is {history.ratio:.1f} times its usual one at that load"
        )
        return Condition(Component.DISK, "slow", part, False, detail)


def _sample(disk: _LocalDisk) -> None:
    try:
        # A read of sysfs never waits for the disk.
        fields = disk.stat.read_bytes().split()
        reads, _, got, reading, writes, _, put, writing = map(int, fields[:8])
    except (OSError, ValueError):
        # It has been removed.
        disk.last = None
        return
    now, counters = (
        clock.monotonic(),
        Counters(reads, reading, writes, writing, got + put),
    )
    if disk.last:
        disk.window += latency.samples(disk.last[1], counters, now - disk.last[0])
    disk.last = now, counters
