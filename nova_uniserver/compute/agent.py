"""Ties a host's loops together: poll, remember, publish, drain and the rest.

Each has a thread of its own, so that a hung disk, queue or API stops only the
loop that needs it.
"""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compute.admin_socket import SUFFIX, AdminSocket, Message
from nova_uniserver.compute.driver import UniServerDriver
from nova_uniserver.compute.health import startup, state_events, state_file
from nova_uniserver.compute.health.drill import ActiveDrill
from nova_uniserver.compute.health.monitor import Monitor
from nova_uniserver.compute.settings import HostSettings
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health.time_gaps import is_ageing
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling.placement import HostStatus
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.sources import reader

# Seconds that a stopping service waits for each loop to finish its round.
STOP_TIMEOUT = 2.0
# Seconds for which a state that is not published yet holds up the drain.
PUBLISH_TIMEOUT = 30.0
# Seconds for which a stopping service tries to announce its stop.
ANNOUNCE_TIMEOUT = 10.0
# Seconds between two writes of the state file when only time has passed.
CHECKPOINT_INTERVAL = 600.0


class HostAgent:
    def __init__(
        self,
        host: str,
        settings: HostSettings,
        driver: UniServerDriver,
        clock: Callable[[], float],
        boot_id: str,
        *,
        fenced: bool,
        tested: Callable[[], bool],
        monotonic: Callable[[], float],
        published: HostSummary | None,
    ) -> None:
        """Work out the host's health, so that Nova's first report is true.

        A loss of power is no crash if tested() says that a fence test has caused it.
        """
        self._host, self._settings = host, settings
        self._clock, self._monotonic = clock, monotonic
        self._margin_controller = settings.margin_controller
        self._drill: ActiveDrill | None = None
        #: What has last been announced, and the real state then.
        self._told: HostSummary | None = None
        self._real: State | None = None
        self._line: AdminSocket | None = None
        self._loops: dict[str, Loop] = {}
        self._save_lock = threading.Lock()
        self._poll_lock, self._memory_lock = threading.Lock(), threading.Lock()
        self._stopped = self._stop_announced = False
        self._publish: Callable[[], None] | None = None
        self._published = threading.Event()

        wall, began = clock(), self._monotonic()
        past = _recall(host, settings.state_file, wall, published)
        record = startup.first_record(
            past, boot_id, wall, settings.health, fenced=fenced, tested=tested
        )
        driver.uniserver_reader = self._reader = reader.Reader(
            reader.host_sources(
                settings.linux_sources,
                settings.injector,
                driver.uniserver_hypervisor_call(),
            ),
            past.record.cursors if past.record else {},
            rebooted=past.file_predates(boot_id),
            timeout=settings.source_timeout,
        )
        driver.uniserver_summary = self.summary
        self._record = dataclasses.replace(record, cursors=self._reader.cursors)
        assert record.watched_until is not None
        self._checkpoint = record.watched_until
        self.monitor = Monitor(
            host,
            record.health,
            settings.health,
            driver.getErrorsUniserver,
            record.watched_until,
            began,
        )
        self._margin_controller.retreated = record.retreated
        self._margin_controller.look()
        # The poll announces the state. Its loop will meet a fault again, and report it.
        with contextlib.suppress(Exception):
            self._poll()

    def summary(self) -> HostSummary:
        settings, health, drill = self._settings, self.monitor.health, self._drill
        status = HostStatus(
            health.state,
            self._margin_controller.mode,
            self.monitor.blind,
            settings.dry_run,
            settings.store,
            settings.verifies_images,
        )
        told = HostSummary(
            status,
            health.since,
            health.reason,
            health.part_to_replace,
            report_interval=settings.report_interval,
            announces_stop=True,
            stopped=self._stop_announced,
            drains_groups=True,
            drained_by_service=True,
            drops_late_requests=not self._settings.dry_run,
            boot_id=self._record.boot_id,
            revision=self._record.revision,
            settings=settings.published,
        )
        if not (drill and drill.covers(health.state)) or self._stop_announced:
            return told
        return dataclasses.replace(
            told,
            status=dataclasses.replace(status, state=drill.state),
            since=drill.began,
            reason="an operator has ordered a drill",
            part="",
            drill_ends=drill.ends,
        )

    def reset(self) -> None:
        """After a repair."""
        with self._poll_lock:
            self._reader.forget()
            self.monitor.reset()
            self._drill = None
        self._poll()

    def drill(self, state: State, seconds: float) -> None:
        now = time.time()
        drill = ActiveDrill(state, now, now + seconds) if seconds else None
        if drill and not drill.covers(real := self.monitor.health.state):
            raise BadInput(
                f"the host is {real.title()} already, which a drill must not hide"
            )
        self._drill = drill
        self._announce()
        self.wake("poll")

    def start(
        self,
        publish: Callable[[], None],
        settle: Callable[[], float | None],
        answer: Callable[[Message], Message],
        reconcile: Callable[[], float | None],
        users: Callable[[], float],
    ) -> None:
        self._publish = publish
        self._line = AdminSocket(self._settings.state_file.with_suffix(SUFFIX), answer)
        # Its loop tries again, and reports the failure.
        with contextlib.suppress(OSError):
            self._line.open()

        def publish_and_tell() -> None:
            told = self._told
            try:
                publish()
            finally:
                with self._memory_lock:
                    if self._told == told:
                        self._published.set()

        poll, retry = self._settings.poll_interval, self._settings.retry_interval
        jobs = [
            ("poll", self._poll, "judge its errors", Kind.FAULT, poll),
            ("save", self._save, "write its state file", Kind.STATE_UNSAVED, poll),
            ("publish", publish_and_tell, "publish its state", Kind.FAULT, retry),
            ("settle", settle, "settle old migrations", Kind.FAULT, retry),
            ("reconcile", reconcile, "check its moved servers", Kind.FAULT, retry),
            ("users", users, "read the recovery service's users", Kind.FAULT, retry),
            ("margins", self._regulate, "set its margins", Kind.FAULT, retry),
            ("line", self._line.serve, "take commands", Kind.FAULT, retry),
        ]
        for name, job, words, kind, interval in jobs:
            outage = Outage(f"Host {self._host}", words, host=self._host, kind=kind)
            self._loops[name] = Loop(f"uniserver-{name}", job, outage, interval)
        for loop in self._loops.values():
            loop.start()

    def await_publication(self) -> bool:
        """Until it has been tried. False if the service is stopping."""
        self._published.wait(PUBLISH_TIMEOUT)
        return not self._stopped

    def halt(self) -> None:
        """End the loops, and leave the state file as it is."""
        self._stopped = True
        self._published.set()
        for loop in self._loops.values():
            loop.stop()
        if self._line:
            self._line.close()
        for loop in self._loops.values():
            loop.join(STOP_TIMEOUT)

    def stop(self) -> None:
        """End the loops, and record and announce that a reboot is no crash."""
        if self._stopped:
            return
        self.halt()
        self._record = dataclasses.replace(
            self._record, stopped_cleanly=True, revision=self._record.revision + 1
        )
        try:
            self._save()
        except OSError as error:
            events.emit(
                Kind.STATE_UNSAVED,
                f"Host {self._host} cannot record its clean stop, so a reboot will "
                f"count as a crash unless Nova hears of the stop: {error}",
                host=self._host,
            )
        if self._publish:
            self._announce_stop(self._publish)

    def _announce_stop(self, publish: Callable[[], None]) -> None:
        """Tell the recovery service, so that it does not cut a reboot short."""
        self._stop_announced, announced = True, threading.Event()

        def attempt() -> None:
            publish()
            announced.set()

        # A call through a queue that is down never returns.
        job = f"Host {self._host}", "announce its clean stop"
        loop = Loop("uniserver-stop", attempt, Outage(*job, host=self._host), 1.0)
        loop.start()
        announced.wait(ANNOUNCE_TIMEOUT)
        loop.stop()

    def _poll(self) -> float:
        with self._poll_lock:
            try:
                self.monitor.poll(self._clock(), self._monotonic())
                self._remember_poll()
            finally:
                self._announce()
        left = self._drill.ends - time.time() if self._drill else 0
        return min(self._settings.poll_interval, left if left > 0 else math.inf)

    def _regulate(self) -> float | None:
        """A drill is no reason to touch a voltage."""
        try:
            return self._margin_controller.run(self.monitor.health.state)
        finally:
            self._remember(retreated=self._margin_controller.retreated)
            self._announce()

    def _announce(self) -> None:
        with self._memory_lock:
            real, told = self.monitor.health.state, self.summary()
            if real is not State.RELIABLE:
                self._drill = None
            before, self._told = self._told, told
            changed, self._real = real is not self._real, real
            state_events.report(self._host, before, told)
            if told != before:
                self._published.clear()
        if told != before:
            self.wake("publish")
        if changed:
            self.wake("margins")

    def _remember_poll(self) -> None:
        monitor, rules = self.monitor, self._settings.health
        assert monitor.harvest is not None
        before, after, now = self._record.health, monitor.health, monitor.now
        # A risk extends the probation at every poll, and an uncorrected error by more.
        extended = after.probation_ends - before.probation_ends > rules.probation
        changed = extended or after.state is not before.state
        self._remember(
            health=after,
            cursors=monitor.harvest.cursors,
            watched_until=now,
            revision=self._record.revision + changed,
        )
        if abs(now - self._checkpoint) >= CHECKPOINT_INTERVAL:
            if is_ageing(after, min(now, self._checkpoint), rules):
                self.wake("save")
            self._checkpoint = now

    def _remember(self, **changes: Any) -> None:
        """Change the record, and save it unless only the time has changed."""
        with self._memory_lock:
            if self._stopped:
                return
            old, new = self._record, dataclasses.replace(self._record, **changes)
            self._record = new
            if new != dataclasses.replace(old, watched_until=new.watched_until):
                self.wake("save")

    def _save(self) -> None:
        with self._save_lock:
            state_file.save(self._settings.state_file, self._record)

    def wake(self, name: str) -> None:
        if name in self._loops:
            self._loops[name].wake()


def _recall(
    host: str, path: Path, now: float, published: HostSummary | None
) -> startup.PreviousRun:
    """Read the state file, and set it aside if it cannot be used."""
    try:
        record = state_file.load(path)
    except state_file.UnreadableStateFile as cause:
        try:
            kept = f"set it aside as {state_file.set_aside(path, now).name}"
        except OSError as error:
            kept = f"cannot set it aside ({error.strerror})"
        sentence = f"Host {host} cannot use its state file and {kept}: {cause}"
        events.emit(Kind.STATE_LOST, sentence, host=host)
        return startup.PreviousRun(unreadable=True, published=published)
    deleted = record is None and state_file.take_deletion(path)
    return startup.PreviousRun(record, deleted=deleted, published=published)
