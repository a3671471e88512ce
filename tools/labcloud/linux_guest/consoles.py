"""Collects the records that the guests acknowledge, from their console logs."""

import collections
import contextlib
import os
import threading
from pathlib import Path
from typing import BinaryIO, Self

from tools.labcloud.linux_guest import records
from tools.labcloud.linux_guest.records import Record
from tools.labcloud.plan import HOME

_INTERVAL = 0.5


class ConsoleWatch:
    """Follows every console log on every host.

    Nova deletes a log when its guest leaves. So each is opened soon after it appears,
    and stays open.
    """

    def __init__(self) -> None:
        self._logs: dict[tuple[Path, int], BinaryIO] = {}
        self._lock, self._done = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._texts = collections.defaultdict[tuple[Path, int], str](str)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        for log in self._logs.values():
            log.close()

    def text(self, server: str) -> str:
        """Return what the server has printed, on all the hosts where it has run."""
        with self._lock:
            self._read()
            return "\n".join(
                text
                for (path, _), text in self._texts.items()
                if path.parent.name == server
            )

    def acknowledged(self, server: str) -> set[Record]:
        return records.printed(self.text(server))

    def _run(self) -> None:
        while not self._done.wait(_INTERVAL):
            with self._lock:
                self._read()

    def _read(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            for path in HOME.glob("*/disks/*/console.log"):
                key = (path, path.stat().st_ino)
                if key not in self._logs:
                    self._logs[key] = path.open("rb")
        for key, log in self._logs.items():
            # libvirt empties a log when it starts a guest again.
            if os.fstat(log.fileno()).st_size < log.tell():
                log.seek(0)
            self._texts[key] += log.read().decode("latin-1")
