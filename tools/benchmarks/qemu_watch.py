"""Watches the QEMU processes for a guest that runs twice. It knows only /proc."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Collection
from pathlib import Path

from tools.benchmarks.polling_watch import PollingWatch

_INTERVAL = 0.25
# A guest wakes its CPU at least 10 times a second. A paused one is woken rarely.
_WAKE_UPS = 2
# In a migration's switchover both ends can have run within the same few looks.
_OVERLAP = 4


@dataclasses.dataclass
class _Process:
    server: str
    wake_ups: int = 0
    runs: bool = False


class QemuWatch(PollingWatch):
    def __init__(self, servers: Collection[str]) -> None:
        super().__init__(_INTERVAL)
        self._servers = servers
        self._processes: dict[Path, _Process] = {}
        self._overlaps = collections.Counter[str]()
        #: The servers that have run twice.
        self.twice: set[str] = set()
        #: How many processes ran each server at the last look.
        self.copies = collections.Counter[str]()

    def _poll(self) -> None:
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if process := self._look(path):
                    found[path] = process
        self._processes = found
        self.copies = collections.Counter(p.server for p in found.values() if p.runs)
        for server in self._servers:
            doubled = self.copies[server] > 1
            self._overlaps[server] = self._overlaps[server] + 1 if doubled else 0
            if self._overlaps[server] >= _OVERLAP:
                self.twice.add(server)

    def _look(self, path: Path) -> _Process | None:
        if not (path / "comm").read_bytes().startswith(b"qemu-system"):
            return None
        found = re.search(rb"\0-uuid\0([^\0]+)", (path / "cmdline").read_bytes())
        if not found or found[1].decode() not in self._servers:
            return None
        process = self._processes.get(path, _Process(found[1].decode()))
        for status in path.glob("task/*/status"):
            with contextlib.suppress(OSError):
                text = status.read_text()
                # One that is frozen stays what it was: it would go on if thawed.
                if re.match(r"Name:.*TCG", text) and "State:\tT" not in text:
                    count = sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", text)))
                    process.runs = count - process.wake_ups >= _WAKE_UPS
                    process.wake_ups = count
        return process
