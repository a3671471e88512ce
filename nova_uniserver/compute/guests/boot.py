"""Starts the guests that were running before this host booted, by priority.

Each gets its first try before the service takes requests, and a loop goes on with those
that must wait. From its first try a server has a task in Nova's database, which keeps
other actions and the drain away from it. A guest whose QEMU has died is started in the
same way.
"""

import concurrent.futures
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection
from typing import Any

from nova import exception, objects, utils
from nova.compute import power_state

from nova_uniserver import clock
from nova_uniserver.cloud import records
from nova_uniserver.compat import records as compat
from nova_uniserver.compute import files
from nova_uniserver.compute.collaborator import Collaborator, logging_failure
from nova_uniserver.compute.evacuation.rejoin import INTERVAL
from nova_uniserver.compute.guests import owners
from nova_uniserver.compute.health import state_file
from nova_uniserver.compute.migration import connections
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy import migrations
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.repair import boot, live_migrations
from nova_uniserver.policy.repair.boot import STARTING, BootStep, GuestAtBoot
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# Seconds for which one start holds up the next, or waits without an alert.
START_TIMEOUT = 60.0
# Seconds for which one try waits for a probe of the stores.
_PROBE_TIMEOUT = 2.0
_DETAILS = ("flavor", "info_cache", "metadata", "numa_topology", "system_metadata")
_RUNNING = ("active", "resized")
_BOOTED = Reason("host_booted", "the host has booted")
_INTERRUPTED = Reason("service_restarted", "its service was restarted during the start")


@dataclasses.dataclass
class _PendingStart:
    server: str
    label: str
    priority: int
    why: Reason
    #: To be called once the server has the task of its start.
    announce: Callable[[], None] | None = None
    since: float = dataclasses.field(default_factory=clock.monotonic)
    failures: int = 0
    not_before: float = 0.0
    #: A thread is at work on it.
    busy: bool = False


class GuestStarter(Collaborator):
    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        self._rejoin = manager.rejoin
        #: Whether this start of the service starts guests.
        self.booted = False
        #: It exists until the last start, so that a successor goes on with them.
        self._note = self._settings.state_file.with_suffix(".starting")
        #: By server, highest priority first.
        self.pending: dict[str, _PendingStart] = {}
        #: The servers that must stay off, since they may run on another host.
        self.withheld: set[str] = set()

    def is_due(self) -> bool:
        """Return whether this start of the service must start guests."""
        if self._rejoin.held or self._settings.resume_guests or self._note.exists():
            return True
        try:
            record = state_file.load(self._settings.state_file)
        except state_file.UnreadableStateFile:
            record = None
        guests_up = () if record else map(self._up, self._instances())
        recorded = record.boot_id if record else None
        return boot.has_booted(self._manager.boot_id(), recorded, guests_up)

    def collect(self, evacuated: Collection[str]) -> None:
        """Find the servers to start. Call it before Nova has cleared any task."""
        self.booted, found = True, []
        for instance in self._instances():
            if instance.uuid in evacuated:
                continue
            if instance.vm_state == "error":
                with logging_failure(f"check the ERROR of server {instance.uuid}"):
                    self._undo_our_error(instance)
            start, case = self._start_of(instance, _BOOTED), self._case(instance)
            ran = instance.power_state == power_state.RUNNING
            if boot.next_step(case) is not BootStep.NOTHING:
                found.append(start)
            elif (case.state == "error" or case.may_have_left) and ran and not case.up:
                text = "does not start {}, because it may run on another host"
                self._alert(start, text, reason="may_run_elsewhere")
                self.withheld.add(instance.uuid)
            elif case.state == "rescued" and ran and not self._settings.resume_guests:
                text = "does not start {}, because it is in rescue"
                self._alert(start, text, reason="in_rescue")
        found.sort(key=lambda each: (-each.priority, each.server))
        self.pending = {each.server: each for each in found}
        if self.pending:
            files.touch(self._note)

    def inherit(self, instance: Any) -> None:
        """Go on with the restart of a crashed guest that a predecessor has begun."""
        if instance.task_state == STARTING and instance.vm_state in _RUNNING:
            start = self._start_of(instance, _INTERRUPTED)
            self.pending.setdefault(instance.uuid, start)

    def restart(self, instance: Any, why: Reason, announce: Callable[[], None]) -> None:
        """Give a crashed guest its first try in this thread. The loop does the rest."""
        start = self._start_of(instance, why)
        start.announce, start.busy = announce, True
        self._executor.clear_alerts(f"start of {start.server}")
        self.pending[start.server] = start
        try:
            utils.synchronized(start.server)(self._advance)(start)
        except Exception as error:
            self._alert_waiting(start, error)
        finally:
            start.busy = False
            self._manager.wake("starts")

    def _start_of(self, instance: Any, why: Reason) -> _PendingStart:
        label = events.server_label(instance.display_name, instance.uuid)
        rank = self._settings.rank(instance)
        return _PendingStart(instance.uuid, label, rank.priority, why)

    def _undo_our_error(self, instance: Any) -> None:
        """Make a server active again if only our request has put it into ERROR.

        The conductor does that to a running server if the scheduler does not answer.
        The recovery service resets it too, but by then its guest would stay off.
        """
        record = records.newest_migration(self._context, instance.uuid)
        if (
            record
            and instance.power_state == power_state.RUNNING
            and live_migrations.came_to_nothing(records.migration_facts(record))
            # A later change means that the ERROR is somebody else's doing.
            and instance.updated_at <= record.updated_at
            and compat.requester(record) in self._manager.users
        ):
            # On a copy, so that the server stays in ERROR here if the write fails.
            reset = instance.obj_clone()
            reset.vm_state = "active"
            reset.save(expected_vm_state=["error"], expected_task_state=[None])
            instance.refresh()
            text = (
                f"resets server {instance.uuid}, because our request for a migration "
                "put it into ERROR while it ran"
            )
            self._executor.report(Kind.RESET, text, instance.uuid, reason="error_state")

    def initializes(self, instance: Any) -> bool:
        """Return whether this starts the server, so that Nova must leave it alone.

        Nova would plug its ports as they were on another host, and fail at that.
        """
        return instance.uuid in self.pending and instance.task_state in (None, STARTING)

    def leaves_to_nova(self, server: str) -> bool:
        """Return whether resume_guests_state_on_host_boot may start the guest."""
        return server not in self.pending and server not in self.withheld

    def start_all(self) -> None:
        """Give each guest its first try. Nova's own heartbeat has not begun yet."""

        def released() -> bool:
            self._rejoin.wait_if_forced_down()
            return True

        self._round(released, self._rejoin.beat_if_due)

    def retry(self) -> float | None:
        """Go on with those that are left. Return the seconds until the next round."""
        self._round(
            lambda: not records.forced_down(self._context, self._host), lambda: None
        )
        return self._settings.retry_interval if self.pending else None

    def _round(self, released: Callable[[], bool], beat: Callable[[], None]) -> None:
        for start in list(self.pending.values()):
            if self._rejoin.abandoned.is_set():
                return
            if start.busy or clock.monotonic() < start.not_before:
                continue
            try:
                if released():
                    self._advance_in_a_thread(start, beat)
            except Exception as error:
                self._alert_waiting(start, error)
        if self.booted and not self.pending:
            with contextlib.suppress(OSError):
                self._note.unlink()

    def _advance_in_a_thread(
        self, start: _PendingStart, beat: Callable[[], None]
    ) -> None:
        """Take the server's next step, but do not wait for ever for one that hangs."""
        outcome = concurrent.futures.Future[None]()

        def work() -> None:
            try:
                # Nova's own actions on a server take this lock too.
                utils.synchronized(start.server)(self._advance)(start)
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
            finally:
                start.busy = False

        thread = threading.Thread(target=work, name="uniserver-start", daemon=True)
        start.busy, began = True, clock.monotonic()
        thread.start()
        while not concurrent.futures.wait([outcome], INTERVAL).done:
            if self._rejoin.abandoned.is_set():
                return
            if clock.monotonic() - began > START_TIMEOUT:
                text = "is still starting {}, and goes on with the others"
                self._alert(start, text, reason="start_hangs")
                return
            beat()
        outcome.result()

    def _advance(self, start: _PendingStart) -> None:
        # Read first: an evacuation clears the task before it sets the new host.
        moves = records.migrations(
            self._context,
            instance_uuid=start.server,
            source_compute=self._host,
            migration_type=migrations.EVACUATION,
            status=list(migrations.STARTING),
        )
        instance = records.instance(self._context, start.server, *_DETAILS)
        step = BootStep.NOTHING
        if instance and instance.host == self._host:
            case = self._case(instance, bool(moves), start.failures)
            if start.why is not _BOOTED:
                # A task that ran during the crash may have recorded it as off.
                case = dataclasses.replace(case, recorded_off=False)
            step = boot.next_step(case)
        if step is BootStep.WAIT:
            if clock.monotonic() - start.since > START_TIMEOUT:
                text = "still waits to start {}, because its task does not end"
                self._alert(start, text, instance.task_state, reason="task_stuck")
            return
        if step is BootStep.START and not self._storage_answers(start):
            return
        if step is BootStep.START and not self._try(start, instance):
            return
        if step is BootStep.FINISH:
            self._finish(start, instance)
        elif step is BootStep.GIVE_UP:
            self._give_up(start, instance)
        del self.pending[start.server]

    def _storage_answers(self, start: _PendingStart) -> bool:
        """Wait briefly for a new probe of the stores, whose loss can kill a QEMU.

        Without the mount, Nova would make new disks under its mount point.
        """
        storage, began = self._manager.storage, clock.monotonic()
        since = max(start.since, start.not_before)
        while storage.lost or not storage.answered_since(start.server, since):
            if storage.lost or began - since > START_TIMEOUT:
                self._alert_waiting(start, Unreachable("its storage does not answer"))
                return False
            late = clock.monotonic() - began > _PROBE_TIMEOUT
            if late or self._rejoin.abandoned.wait(_PROBE_TIMEOUT / 100):
                return False
        return True

    def _try(self, start: _PendingStart, instance: Any) -> bool:
        """Start the guest, and return whether nothing is left to do for it."""
        if instance.task_state is None:
            state, instance.task_state = instance.vm_state, STARTING
            try:
                instance.save(expected_vm_state=[state], expected_task_state=[None])
            except exception.InstanceUpdateConflict:
                return False
            if start.why is _BOOTED:
                owners.record_start_after_boot(instance)
        if start.announce:
            start.announce()
            start.announce = None
        try:
            self._manager.resizes.end_here(self._context, instance)
            connections.connect_here(self._manager, self._context, instance)
            if self._is_evacuated(instance):
                return False
            self._manager.start_guest(self._context, instance)
        except connections.ServiceOutage as error:
            self._alert_waiting(start, error)
            return False
        except Exception as error:
            events.LOG.exception("Cannot start server %s.", start.server)
            start.failures += 1
            start.not_before = clock.monotonic() + boot.retry_delay(
                start.failures, self._settings.retry_interval
            )
            text = (
                f"has failed to start {{}}, and tries {boot.MAX_ATTEMPTS} times in all"
            )
            self._alert(start, text, error, reason="start_failed")
            return False
        self._finish(start, instance)
        return True

    def _is_evacuated(self, instance: Any) -> bool:
        """Return whether an evacuation has begun, which Nova lets pass any task."""
        now = records.instance(self._context, instance.uuid)
        return bool(
            now and (now.host != self._host or "rebuild" in (now.task_state or ""))
        )

    def _finish(self, start: _PendingStart, instance: Any) -> None:
        if self._up(instance):
            instance.power_state = self._manager._get_power_state(instance)
        instance.task_state = None
        try:
            instance.save(expected_task_state=[STARTING])
        except (exception.InstanceUpdateConflict, exception.InstanceNotFound):
            if self._is_evacuated(instance):
                self._manager.driver.power_off(instance)
                text = f"switches off {start.label}, because its evacuation has begun"
                self._executor.report(
                    Kind.REFUSED, text, start.server, reason="evacuating"
                )
        else:
            text = (
                f"has started {start.label} of priority {start.priority} again, "
                f"because {start.why}"
            )
            self._executor.report(
                Kind.RESTARTED, text, start.server, reason=start.why.code
            )

    def _give_up(self, start: _PendingStart, instance: Any) -> None:
        """Leave the server stopped. In ERROR, Nova would not let its owner start it."""
        task, instance.task_state = instance.task_state, None
        instance.power_state = power_state.SHUTDOWN
        if instance.vm_state == "active":
            instance.vm_state = "stopped"
        instance.save(expected_task_state=[task])
        text = (
            f"leaves {{}} for its owner to start, after {start.failures} failed starts"
        )
        self._alert(start, text, reason="start_given_up")

    def _instances(self) -> Any:
        return objects.InstanceList.get_by_host(self._context, self._host, ["flavor"])

    def _case(
        self, instance: Any, evacuating: bool = False, failures: int = 0
    ) -> GuestAtBoot:
        # A failed evacuation leaves NOSTATE in the record of a server that ran.
        off, up = instance.power_state == power_state.SHUTDOWN, self._up(instance)
        gone = self._manager._get_power_state(instance) == power_state.NOSTATE
        left = gone and any(
            move.kind != migrations.EVACUATION
            for move in connections.failed_moves(instance)
        )
        return GuestAtBoot(
            instance.vm_state, instance.task_state, off, up, evacuating, failures, left
        )

    def _up(self, instance: Any) -> bool:
        return self._manager._get_power_state(instance) not in connections.DOWN

    def _alert_waiting(self, start: _PendingStart, error: Exception) -> None:
        text = "cannot yet start {}, and keeps trying"
        self._alert(start, text, error, reason="start_postponed")

    def _alert(
        self, start: _PendingStart, predicate: str, cause: object = None, *, reason: str
    ) -> None:
        """Alert once for each reason. In the predicate, {} stands for the server."""
        if self._executor.is_new(f"start of {start.server}", reason):
            text = predicate.format(start.label) + (f": {cause}" if cause else "")
            self._executor.report(Kind.STRANDED, text, start.server, reason=reason)
