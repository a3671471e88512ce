"""Ties a host's loops together: poll, remember, publish and drain.

Each has a thread of its own, so that a hung disk, queue or API stops only the
loop that needs it.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path

from nova_uniserver.compute import state_file
from nova_uniserver.compute.driver import UniServerDriver
from nova_uniserver.compute.monitor import Monitor
from nova_uniserver.compute.settings import HostSettings
from nova_uniserver.compute.state_file import Record
from nova_uniserver.policy import health
from nova_uniserver.policy.placement import HostStatus
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.sources.hypervisor import HypervisorSource
from nova_uniserver.sources.reader import Reader

# Seconds that a stopping service waits for each loop to finish its round.
STOP_TIMEOUT = 2.0


class Agent:
    def __init__(
        self,
        host: str,
        settings: HostSettings,
        driver: UniServerDriver,
        clock: Callable[[], float],
        boot_id: str,
        *,
        fenced: bool,
    ) -> None:
        """Work out the host's health, so that Nova's first report is true."""
        self._host, self._settings, self._clock = host, settings, clock
        self._loops: dict[str, Loop] = {}
        self._save_lock = threading.Lock()
        self._stopped = False

        previous, lost = _recall(host, settings.state_file, clock())
        rebooted = previous is not None and previous.boot_id != boot_id
        cursors = previous.cursors if previous else {}
        call = None if settings.injector else driver.uniserver_hypervisor_call()
        hypervisor = [HypervisorSource(call)] if call else []
        driver.uniserver_reader = Reader(
            settings.injector or hypervisor or settings.linux_sources,
            cursors,
            rebooted=rebooted,
            timeout=settings.source_timeout,
        )
        driver.uniserver_status = self.status
        first = health.start(
            previous.health if previous else None,
            clock(),
            settings.health,
            rebooted=rebooted,
            stopped_cleanly=previous.stopped_cleanly if previous else True,
            fenced=fenced,
            state_lost=lost,
        )
        self._monitor = Monitor(
            host, first, settings.health, driver.getErrorsUniserver, settings.margins
        )
        self._monitor.report_state()
        self._record = Record(boot_id, False, first, {} if rebooted else cursors)
        # The loop will meet the same fault again, and report it.
        with contextlib.suppress(Exception):
            self._poll()

    def status(self) -> HostStatus:
        settings, monitor = self._settings, self._monitor
        return HostStatus(
            monitor.health.state,
            settings.margins,
            monitor.blind,
            settings.dry_run,
            settings.store,
        )

    def start(
        self,
        publish: Callable[[], None],
        drain: Callable[[], float | None],
        settle: Callable[[], float | None],
    ) -> None:
        def publish_then_drain() -> None:
            try:
                publish()
            finally:
                self.wake("drain")

        poll, retry = self._settings.poll_interval, self._settings.drain.retry_interval
        jobs = [
            ("poll", self._poll, "judge its errors", Kind.FAULT, poll),
            ("save", self._save, "write its state file", Kind.STATE_UNSAVED, poll),
            ("publish", publish_then_drain, "publish its state", Kind.FAULT, retry),
            ("drain", drain, "drain", Kind.FAULT, retry),
            ("settle", settle, "settle old migrations", Kind.FAULT, retry),
        ]
        for name, job, words, kind, interval in jobs:
            outage = Outage(f"Host {self._host}", words, host=self._host, kind=kind)
            self._loops[name] = Loop(f"uniserver-{name}", job, outage, interval)
        for loop in self._loops.values():
            loop.start()

    def halt(self) -> None:
        """End the loops, and leave the state file as it is."""
        self._stopped = True
        for loop in self._loops.values():
            loop.stop()
        for loop in self._loops.values():
            loop.join(STOP_TIMEOUT)

    def stop(self) -> None:
        """End the loops, and record that a reboot from here on is no crash."""
        if self._stopped:
            return
        self.halt()
        self._record = dataclasses.replace(self._record, stopped_cleanly=True)
        try:
            self._save()
        except OSError as error:
            events.emit(
                Kind.STATE_UNSAVED,
                f"Host {self._host} cannot record its clean stop, so a reboot will "
                f"count as a crash: {error}",
                host=self._host,
            )

    def _poll(self) -> float:
        monitor, before = self._monitor, self.status()
        try:
            monitor.poll(self._clock())
        finally:
            if self.status() != before:
                self.wake("publish")
        assert monitor.harvest is not None
        record = dataclasses.replace(
            self._record, health=monitor.health, cursors=monitor.harvest.cursors
        )
        if record != self._record and not self._stopped:
            self._record = record
            self.wake("save")
        return self._settings.poll_interval

    def _save(self) -> None:
        with self._save_lock:
            state_file.save(self._settings.state_file, self._record)

    def wake(self, name: str) -> None:
        if name in self._loops:
            self._loops[name].wake()


def _recall(host: str, path: Path, now: float) -> tuple[Record | None, bool]:
    """The last record, and whether there was one that is lost."""
    try:
        return state_file.load(path), False
    except state_file.Unreadable as cause:
        try:
            kept = f"set it aside as {state_file.set_aside(path, now).name}"
        except OSError as error:
            kept = f"cannot set it aside ({error.strerror})"
        sentence = f"Host {host} cannot use its state file and {kept}: {cause}"
        events.emit(Kind.STATE_LOST, sentence, host=host)
        return None, True
