"""Runs inside the machine as the user nova, and polls and judges on request.

It is a host's agent without Nova, which takes too long to import under emulation.
"""

import contextlib
import ctypes
import dataclasses
import logging
import mmap
import os
import pickle
import pwd
import sqlite3
import time
import traceback

from nova_uniserver import conf
from nova_uniserver.compute.health import monitor, startup, state_file
from nova_uniserver.compute.health.pages import PageRetirer
from nova_uniserver.compute.health.soft_offline import SoftOffline
from nova_uniserver.policy.errors import ErrorCount
from nova_uniserver.policy.health.model import Health
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.sources import reader

_STATE_FILE = state_file.location("/var/lib/nova", "machine")
_PAGES: list[mmap.mmap] = []


class Service:
    def __init__(self, *sources: str) -> None:
        options = conf.load(["/etc/nova/nova.conf"])
        options.set_override("enabled", list(sources), conf.sources.GROUP)
        self._sources = conf.sources.settings(options)
        settings, boot_id = conf.health.settings(options), startup.boot_id()
        past = startup.PreviousRun(state_file.load(_STATE_FILE))
        self._record = startup.first_record(past, boot_id, time.time(), settings)
        executor, pages = Executor("Host machine", False), options[conf.pages.GROUP]
        self._retirer = PageRetirer(
            executor, SoftOffline(self._sources), pages.max_pages, pages.stand_back
        )
        self._retirer.restore(self._record.health.faults.pages, ())
        self._reader = reader.Reader(
            reader.linux_sources(self._sources),
            past.record.cursors if past.record else {},
            rebooted=past.file_predates(boot_id),
            timeout=self._sources.timeout,
        )
        self._monitor = monitor.Monitor(
            executor,
            self._record.health,
            settings,
            self._read,
            time.time(),
            time.monotonic(),
        )

    def poll(self) -> tuple[reader.PollResult, Health]:
        self._monitor.settings = self._retirer.rules(self._monitor.settings)
        self._monitor.poll(time.time(), time.monotonic())
        self._settle()
        self._retirer.run()
        self._settle()
        result, health = self._monitor.result, self._monitor.health
        assert result is not None
        self._record = dataclasses.replace(
            self._record,
            health=health,
            cursors=result.cursors,
            watched_until=self._monitor.now,
        )
        state_file.save(_STATE_FILE, self._record)
        return result, health

    def pages(self) -> tuple[str, dict[str, list[int]]]:
        """Return who retires pages, and the pages' addresses by their status."""
        found = self._retirer.status(self._monitor.health.faults.pages)
        addresses = {name: [p.address for p in each] for name, each in found.items()}
        return self._retirer.retirer, addresses

    def totals(self) -> list[tuple[str, ErrorCount]]:
        return reader.totals(reader.linux_sources(self._sources))[0]

    def dump_rasdaemon(self) -> str:
        address = f"file:{self._sources.rasdaemon_db}?immutable=1"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            return "".join(f"{line}\n" for line in database.iterdump())

    def allocate(self, content: bytes) -> str:
        """Fill a page of this process, and return the command that tells its frame."""
        _PAGES.append(page := mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
        page.write(content)
        number = ctypes.addressof(ctypes.c_char.from_buffer(page)) // mmap.PAGESIZE
        return (
            f"dd if=/proc/{os.getpid()}/pagemap bs=8 skip={number} count=1 status=none"
            " | od -An -tx8"
        )

    def last_page(self) -> bytes:
        return _PAGES[-1][:].rstrip(b"\0")

    def _read(self, now: float) -> reader.PollResult:
        result = self._reader.read(now, wait_for_all=True)
        self._retirer.note_errors(result.errors)
        return result

    def _settle(self) -> None:
        judge = self._monitor
        judge.health, _ = self._retirer.settle(judge.health, judge.now, judge.settings)


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    port = os.open("/dev/service", os.O_RDWR)
    nova = pwd.getpwnam("nova")
    os.initgroups(nova.pw_name, nova.pw_gid)
    os.setgid(nova.pw_gid)
    os.setuid(nova.pw_uid)
    requests, answers = os.fdopen(port, "rb"), os.fdopen(os.dup(port), "wb")
    service = None
    while True:
        method, arguments = pickle.load(requests)
        try:
            if method == "start":
                service, answer = Service(*arguments), (None, "")
            else:
                answer = getattr(service, method)(*arguments), ""
        except Exception:
            answer = None, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
