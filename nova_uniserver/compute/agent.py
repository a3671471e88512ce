"""Runs a host's loops: poll, save, publish, set the margins, and the repairs.

Each has a thread of its own, so that a hung disk, queue or API stops only the
loop that needs it.
"""

import collections
import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from nova_uniserver import clock
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compat import abilities, threads
from nova_uniserver.compute.admin_socket import SUFFIX, AdminSocket, Message
from nova_uniserver.compute.driver import UniServerDriver
from nova_uniserver.compute.health import gauges, startup, state_events, state_file
from nova_uniserver.compute.health.monitor import Monitor
from nova_uniserver.compute.settings import HostSettings
from nova_uniserver.compute.storage.watch import StorageWatch
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health import crashes, parts
from nova_uniserver.policy.health.time_gaps import is_ageing
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling.placement import HostStatus
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.sources import reader

# Seconds that a stopping service waits for each loop to finish its round.
STOP_TIMEOUT = 2.0
# Seconds for which a stopping service tries to announce its stop.
ANNOUNCE_TIMEOUT = 10.0
# Seconds for which an operator's reset waits for its poll.
RESET_TIMEOUT = 55.0
# Seconds between two writes of the state file when only time has passed.
CHECKPOINT_INTERVAL = 600.0
# Seconds after which a host that still runs takes its shutdown to have failed.
SHUTDOWN_TIMEOUT = 600.0


class LoopJob(NamedTuple):
    #: It names the thread, and is the reason code of its faults.
    name: str
    #: Completes "cannot ...".
    words: str
    #: Returns the seconds until its next run, or None to wait until it is woken.
    run: Callable[[], float | None]
    fault: Kind = Kind.FAULT


class _ActiveDrill(NamedTuple):
    """A state that a host rehearses for a time. Nothing of it is stored."""

    state: State
    began: float
    ends: float

    def covers(self, real: State) -> bool:
        """Return whether it holds. Real trouble ends it, and so cannot pass for it."""
        return real is State.RELIABLE and clock.now() < self.ends


class HostAgent:
    def __init__(
        self,
        host: str,
        settings: HostSettings,
        driver: UniServerDriver,
        wall_clock: Callable[[], float],
        boot_id: str,
        *,
        fenced: bool,
        tested: Callable[[], bool],
        monotonic: Callable[[], float],
        published: HostSummary | None,
        storage: StorageWatch,
    ) -> None:
        """Work out the host's health, so that Nova's first report is true.

        A loss of power is no crash if tested() says that a fence test has caused it.
        """
        self._host, self._settings = host, settings
        self._clock, self._monotonic = wall_clock, monotonic
        self._margin_controller = settings.margin_controller
        self._page_retirer = settings.page_retirer
        self._storage = storage
        self._drill: _ActiveDrill | None = None
        #: What has last been announced, and the real state then.
        self._announced: HostSummary | None = None
        self._real: State | None = None
        self._socket: AdminSocket | None = None
        self._loops: dict[str, Loop] = {}
        self._save_lock = threading.Lock()
        self._memory_lock = threading.Lock()
        #: One for each reset that waits for the next poll.
        self._resets = collections.deque[futures.Future[None]]()
        self._stopped = self._stop_announced = False
        self._publish: Callable[[], None] | None = None
        self._shutdown_ends = math.inf

        wall, began = wall_clock(), self._monotonic()
        past = _previous_run(settings.executor, settings.state_file, wall, published)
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
        # The state file has neither a part's totals nor when its condition began.
        self._parts = published.parts if published and not past.deleted else ()
        driver.uniserver_summary = self.summary
        self._record = dataclasses.replace(
            record,
            cursors=self._reader.cursors,
            poisoned_pages=self._page_retirer.poisoned,
        )
        assert record.watched_until is not None
        self._checkpoint = record.watched_until
        self.monitor = Monitor(
            settings.executor,
            record.health,
            settings.health,
            lambda now: self._take(driver.getErrorsUniserver(now)),
            record.watched_until,
            began,
        )
        self._margin_controller.retreated = record.retreated
        self._margin_controller.history = record.margin_history
        self._margin_controller.read_back()
        # The poll announces the state. Its loop will meet a fault again, and report it.
        with contextlib.suppress(Exception):
            self._poll()

    def summary(self) -> HostSummary:
        """Return what the host publishes, which is a drill's state during a drill."""
        settings, health, drill = self._settings, self.monitor.health, self._drill
        path, storage = self._storage.status()
        status = HostStatus(
            health.state,
            self._margin_controller.mode,
            self.monitor.blind,
            settings.executor.dry_run,
            settings.disks.name,
            settings.verifies_images,
            path,
            suspect=bool(health.suspect_parts),
        )
        summary = HostSummary(
            status,
            health.since,
            health.reason,
            health.part_to_replace,
            report_interval=settings.report_interval,
            announces_stop=True,
            stopped=self._stop_announced,
            drains_groups=True,
            drained_by_service=True,
            migratable_aliases=settings.migratable_aliases,
            drops_late_requests=not status.dry_run,
            reports_no_guests=abilities.CLAIMS and not status.dry_run,
            boot_id=self._record.boot_id,
            revision=self._record.revision,
            settings=settings.published,
            storage=storage,
            parts=self._parts,
            crash=crashes.describe(health.crash),
            can_shut_down=bool(settings.shutdown_command) and not status.dry_run,
            governed=self._margin_controller.governed,
            margin_history=self._margin_controller.history,
        )
        if not (drill and drill.covers(health.state)) or self._stop_announced:
            return summary
        return dataclasses.replace(
            summary,
            status=dataclasses.replace(status, state=drill.state),
            since=drill.began,
            reason="an operator has ordered a drill",
            part="",
            drill_ends=drill.ends,
        )

    def reset(self) -> None:
        """Make the host forget its errors after a repair, and wait for that poll."""
        was_reliable = self.monitor.health.state is State.RELIABLE
        self._resets.append(done := futures.Future[None]())
        self.wake("poll")
        try:
            done.result(RESET_TIMEOUT)
        except TimeoutError:
            # Carried out later, it would erase errors that the operator has not seen.
            done.cancel()
            raise BadInput("the reset waits for a poll that has not ended") from None
        # The reset that ends a probation must not also end the wait that follows it.
        if was_reliable:
            self._margin_controller.forget_setbacks()
            self.wake("margins")

    def lease_margins(self, seconds: float) -> None:
        """Run at extended margins for so many seconds. Zero switches back."""
        status = self.summary().status
        if seconds and (status.state is not State.RELIABLE or _doubtful(status)):
            raise BadInput("it is not Reliable, or is blind or has a suspect part")
        self._margin_controller.lease(seconds)
        self.wake("margins")

    def drill(self, state: State, seconds: float) -> None:
        """Publish this state for so many seconds. Zero ends a drill."""
        now = clock.now()
        drill = _ActiveDrill(state, now, now + seconds) if seconds else None
        if drill and not drill.covers(real := self.monitor.health.state):
            raise BadInput(
                f"the host is {real.title()} already, which a drill must not hide"
            )
        self._drill = drill
        self._announce()
        self.wake("poll")

    def expect_shutdown(self, expected: bool) -> None:
        """Record whether the end of this boot is planned, and so is no crash."""
        ends = self._monotonic() + SHUTDOWN_TIMEOUT
        self._shutdown_ends = ends if expected else math.inf
        self._remember(stopped_cleanly=expected)
        if expected:
            self._save()

    def start(
        self,
        publish: Callable[[], None],
        answer: Callable[[Message], Message],
        repairs: Iterable[LoopJob],
    ) -> None:
        """Start the loops that watch the host's health, and one for each repair."""
        self._publish = publish
        self._socket = AdminSocket(
            self._settings.state_file.with_suffix(SUFFIX), answer
        )
        # Its loop tries again, and reports the failure.
        with contextlib.suppress(OSError):
            self._socket.open()

        for job in (
            LoopJob("poll", "judge its errors", self._poll),
            LoopJob("save", "write its state file", self._save, Kind.STATE_UNSAVED),
            LoopJob("publish", "publish its state", publish),
            LoopJob("margins", "set its margins", self._set_margins),
            LoopJob("pages", "retire its faulty pages", self._retire_pages),
            LoopJob("commands", "take commands", self._socket.serve),
            *self._storage_jobs(),
            *repairs,
        ):
            self._loops[job.name] = self._loop(job, self._settings.retry_interval)
        for loop in self._loops.values():
            loop.start()

    def _storage_jobs(self) -> Iterator[LoopJob]:
        yield LoopJob("latency", "watch its disks' latency", self._storage.latency.run)
        if self._storage.libvirt:
            yield LoopJob(
                "guest_disks", "examine its guests' disks", self._storage.examine
            )

    def _take(self, result: reader.PollResult) -> reader.PollResult:
        """Show the sources' errors to the page retirer, and add the slow disks."""
        self._page_retirer.note_errors(result.errors)
        slow = self._storage.latency.conditions
        return dataclasses.replace(result, conditions=(*result.conditions, *slow))

    def _loop(self, job: LoopJob, retry_interval: float) -> Loop:
        who, host = self._settings.executor.who, self._host
        outage = Outage(who, job.words, reason=job.name, host=host, kind=job.fault)
        return Loop(f"uniserver-{job.name}", job.run, outage, retry_interval)

    def halt(self) -> None:
        """End the loops, and leave the state file as it is."""
        self._stopped = True
        self._storage.stop()
        for loop in self._loops.values():
            loop.stop()
        if self._socket:
            self._socket.close()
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
            text = (
                "cannot record its clean stop, so a reboot will count as a crash "
                f"unless Nova hears of the stop: {error}"
            )
            self._settings.executor.report(Kind.STATE_UNSAVED, text, reason="stop")
        if self._publish:
            self._announce_stop(self._publish)

    def _announce_stop(self, publish: Callable[[], None]) -> None:
        """Tell the recovery service, so that it does not cut a reboot short."""
        self._stop_announced, announced = True, threading.Event()

        def attempt() -> None:
            publish()
            announced.set()

        # A call through a queue that is down never returns.
        loop = self._loop(LoopJob("stop", "announce its clean stop", attempt), 1.0)
        loop.start()
        announced.wait(ANNOUNCE_TIMEOUT)
        loop.stop()

    def _poll(self) -> float:
        resets = [self._resets.popleft() for _ in range(len(self._resets))]
        resets = [each for each in resets if each.set_running_or_notify_cancel()]
        try:
            if resets:
                self._reader.reset_baselines()
                self.monitor.reset()
                self._storage.reset()
                self._drill = None
                self._parts = tuple(each for each in self._parts if each.condition)
            if self._monotonic() > self._shutdown_ends:
                self.expect_shutdown(False)
            self._judge()
            self._remember_poll()
        except Exception as error:
            for done in resets:
                done.set_exception(error)
            raise
        finally:
            self._announce()
        for done in resets:
            done.set_result(None)
        left = self._drill.ends - clock.now() if self._drill else 0
        return min(self._settings.poll_interval, left if left > 0 else math.inf)

    def _judge(self) -> None:
        monitor, retirer = self.monitor, self._page_retirer
        monitor.settings = rules = retirer.rules(monitor.settings)
        monitor.poll(self._clock(), self._monotonic())
        monitor.health, has_work = retirer.settle(monitor.health, monitor.now, rules)
        if has_work:
            self.wake("pages")
        found = gauges.of_host(self._host, monitor.health, retirer)
        self._settings.gauges.publish("host", found, math.inf)

    def _retire_pages(self) -> float:
        pause = self._page_retirer.run()
        if self.monitor.health.faults.pages:
            self.wake("poll")
        return pause

    def _set_margins(self) -> float | None:
        """Set the margins for the real state. A drill must not touch a voltage."""
        controller = self._margin_controller

        def remember() -> None:
            self._remember(
                retreated=controller.retreated, margin_history=controller.history
            )

        def save() -> None:
            remember()
            self._save()

        try:
            return controller.run(self.monitor.health.state, save)
        finally:
            remember()
            self._announce()

    def _announce(self) -> None:
        with self._memory_lock:
            real, summary = self.monitor.health.state, self.summary()
            if real is not State.RELIABLE:
                self._drill = None
            before, self._announced = self._announced, summary
            changed, self._real = real is not self._real, real
            executor, cause = self._settings.executor, self.monitor.health.cause
            margins_file = self._settings.margins_file
            state_events.report(executor, before, summary, cause, margins_file)
        if summary != before:
            self.wake("publish")
            self.wake("requests")
            self.wake("users")
        if _doubtful(summary.status) and self._margin_controller.leased:
            self._margin_controller.lease(0)
            changed = True
        if changed:
            self.wake("margins")

    def _remember_poll(self) -> None:
        monitor, rules = self.monitor, self._settings.health
        assert monitor.result is not None
        before, after, now = self._record.health, monitor.health, monitor.now
        found = monitor.result.errors, monitor.result.conditions
        serials = monitor.result.serials
        self._parts = parts.follow(self._parts, after, *found, now, rules, serials)
        # A risk extends the probation at every poll, and an uncorrected error by more.
        extended = after.probation_ends - before.probation_ends > rules.probation
        changed = extended or after.state is not before.state
        changed |= len(after.suspect_parts) > len(before.suspect_parts)
        self._remember(
            health=after,
            cursors=monitor.result.cursors,
            watched_until=now,
            poisoned_pages=self._page_retirer.poisoned,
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
            path, record = self._settings.state_file, self._record
            # The file may be on a store that hangs.
            threads.in_a_real_thread(lambda: state_file.save(path, record))

    def wake(self, name: str) -> None:
        if name in self._loops:
            self._loops[name].wake()


def _doubtful(status: HostStatus) -> bool:
    """Return whether the host would miss new errors, or has a part that has failed."""
    return status.blind or status.suspect


def restore_pages(settings: HostSettings, boot_id: str) -> None:
    """Retire the stored pages again. Call it before Nova starts any guest."""
    # The agent reports such a file.
    with contextlib.suppress(state_file.UnreadableStateFile):
        if record := state_file.load(settings.state_file):
            poisoned = record.poisoned_pages if record.boot_id == boot_id else ()
            settings.page_retirer.restore(record.health.faults.pages, poisoned)


def _previous_run(
    executor: Executor, path: Path, now: float, published: HostSummary | None
) -> startup.PreviousRun:
    """Read the state file, and set it aside if it cannot be used."""
    try:
        record = state_file.load(path)
    except state_file.UnreadableStateFile as cause:
        try:
            kept = f"set it aside as {state_file.set_aside(path, now).name}"
        except OSError as error:
            kept = f"cannot set it aside ({error.strerror})"
        text = f"cannot use its state file and {kept}: {cause}"
        executor.report(Kind.STATE_LOST, text, reason="file_unreadable")
        return startup.PreviousRun(unreadable=True, published=published)
    deleted = record is None and state_file.take_deletion(path)
    return startup.PreviousRun(record, deleted=deleted, published=published)
