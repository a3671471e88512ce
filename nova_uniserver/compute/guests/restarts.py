"""Restarts the guests that crash, panic or hang, and lists each restart as an action.

Nothing is stored on the host. libvirt remembers why a QEMU has ended, the server's
actions count its restarts, and its task shows a start that has not ended.
"""

import contextlib
import functools
import math
import threading
from typing import Any

from nova import context as nova_context
from nova import exception, objects
from nova.compute import power_state

from nova_uniserver import clock
from nova_uniserver.cloud import records, times
from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.compute.guests import owners
from nova_uniserver.compute.guests.boot import START_TIMEOUT
from nova_uniserver.policy.health import guests
from nova_uniserver.policy.health.guests import (
    FailedGuest,
    Failure,
    GuestEvent,
    GuestState,
    Step,
)
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# The most seconds between two checks of a server that has begun to wait.
_RECHECK = 2.0
# Seconds for which a guest's resets are ignored after one that was not listed. A guest
# can cause them as often as it likes.
_MUTE = 60.0
_FOUND = {GuestState.DEAD: Failure.CRASH, GuestState.PANICKED: Failure.PANIC}
_DETAILS = ("flavor", "metadata", "system_metadata")


def add_action(server: str, name: str) -> None:
    """Add an entry to the server's actions. A new context gives it its own request."""
    objects.InstanceAction.action_start(nova_context.get_admin_context(), server, name)


class GuestRestarts(Collaborator):
    """A dry run calls this too, and reports what it would restart."""

    def __init__(self, manager: Any, domains: Any) -> None:
        super().__init__(manager)
        self._domains, self._rules = domains, self._settings.guests
        self._stopping: threading.Event = manager.rejoin.abandoned
        #: Guards the two below.
        self._lock = threading.Lock()
        #: By server, the failure that its thread handles next.
        self._failures: dict[str, Failure] = {}
        #: The servers that have a thread.
        self._working: set[str] = set()
        #: The dead or panicked guests that stay as they are.
        self._left: set[str] = set()
        #: By server, whether its watchdog has ended its QEMU, if the end was seen.
        self._ended_by_watchdog: dict[str, bool] = {}
        #: The servers whose reset is listed, and has not succeeded yet.
        self._announced: set[str] = set()
        self._muted_until: dict[str, float] = {}

    def run(self) -> float:
        """Look for failed guests, and then pass on events until the next look is due.

        The look finds what has happened while this service or libvirtd was down.
        """
        failed, now = self._domains.failed(), clock.monotonic()
        self._pass_on_events(0)
        self._left.intersection_update(failed)
        self._muted_until = {
            s: t for s, t in self._muted_until.copy().items() if t > now
        }
        for server, state in failed.items():
            if server not in self._left and server not in self._working:
                self.record_failure(server, _FOUND[state])
        due = now + self._settings.retry_interval
        while (left := due - clock.monotonic()) > 0 and not self._stopping.is_set():
            self._pass_on_events(left)
        return 0

    def _pass_on_events(self, timeout: float) -> None:
        for server, event in self._domains.events(timeout):
            self._manager.hangs.on_event(server, event)
            match event:
                case GuestEvent.BOOTED:
                    self._ended_by_watchdog.pop(server, None)
                    self._muted_until.pop(server, None)
                    self._executor.clear_alerts(_topic(server))
                case GuestEvent.WATCHDOG_POWEROFF:
                    self._ended_by_watchdog[server] = True
                case GuestEvent.STOPPED:
                    self._on_stop(server)
                case GuestEvent.PANICKED:
                    self.record_failure(server, Failure.PANIC)
                case GuestEvent.WATCHDOG_RESET:
                    self.record_failure(server, Failure.WATCHDOG)

    def _on_stop(self, server: str) -> None:
        if self._domains.state(server) is GuestState.DEAD:
            self._ended_by_watchdog.setdefault(server, False)
            self._left.discard(server)
            self.record_failure(server, Failure.CRASH)
        else:
            self._ended_by_watchdog.pop(server, None)
            self._executor.clear_alerts(_topic(server))

    def keeps_active(self, server: str, power: int) -> bool:
        """Return whether Nova must not stop a server whose guest it has found down."""
        if power not in (power_state.SHUTDOWN, power_state.CRASHED):
            return False
        if server in self._left:
            return False
        # The loop deals with a dead guest, and any other has been restarted since.
        return self._domains.state(server) is not GuestState.OFF

    def record_failure(self, server: str, failure: Failure) -> None:
        """Have a failure handled by the server's own thread, which may hang."""
        if not (failure.is_hang or self._rules.restart_crashed):
            return
        muted = clock.monotonic() < self._muted_until.get(server, -math.inf)
        with self._lock:
            if failure is Failure.CRASH:
                self._failures[server] = failure
            elif not muted:
                self._failures.setdefault(server, failure)
            if server in self._working or server not in self._failures:
                return
            threading.Thread(
                target=self._work, args=[server], name="uniserver-restart", daemon=True
            ).start()
            self._working.add(server)

    def _work(self, server: str) -> None:
        since = clock.monotonic()
        while failure := self._next_failure(server):
            overdue = clock.monotonic() - since > START_TIMEOUT
            try:
                if self._handle(server, failure, overdue=overdue):
                    self._announced.discard(server)
                    since = clock.monotonic()
                    continue
            except Exception as error:
                if self._executor.is_new(_topic(server), type(error).__name__):
                    events.LOG.exception("Traceback of the fault below:")
                    text = (
                        f"cannot yet restart server {server}, and keeps trying: {error}"
                    )
                    self._executor.report(Kind.FAULT, text, server, reason="restart")
            with self._lock:
                self._failures.setdefault(server, failure)
            pause = self._settings.retry_interval
            self._stopping.wait(pause if overdue else min(pause, _RECHECK))

    def _next_failure(self, server: str) -> Failure | None:
        with self._lock:
            failure = self._failures.pop(server, None)
            if failure is None or self._stopping.is_set():
                self._working.discard(server)
                return None
            return failure

    def _handle(self, server: str, failure: Failure, *, overdue: bool) -> bool:
        """Observe, decide and act. Return False if the server must wait."""
        hangs = self._manager.hangs
        # Read first: a start or a repair that ends meanwhile changes the server.
        in_repair = (
            server in self._manager.starter.pending
            or server in self._manager.interrupted.open
        )
        if not (instance := records.instance(self._context, server, *_DETAILS)):
            self._left.add(server)
            return True
        case = self._observe(instance, failure, in_repair)
        if failure.is_hang:
            # Its owner may have withdrawn the watch, and the guest may have recovered.
            hangs.learn(instance)
            if not hangs.is_hung(server):
                return True
        step, why = guests.decide(case, self._rules)
        if step is Step.WAIT:
            # The starter and the repairs raise their own alerts.
            if overdue and not in_repair:
                self._alert_waiting(server, case)
            return False
        if self._stopping.is_set():
            return True
        restarted = False
        if step in (Step.START, Step.RESET, Step.RECORD):
            restarted = self._restart(instance, failure, step)
        elif step is not Step.NOTHING:
            self._give_up(instance, step, why)
        if not restarted:
            self._leave(instance, case, stopped=step is Step.STOP)
        if failure.is_hang:
            (hangs.excuse if restarted else hangs.postpone)(server)
            with self._lock:
                # The watch has gone on reporting this hang.
                if self._failures.get(server) is failure:
                    del self._failures[server]
        return True

    def _alert_waiting(self, server: str, case: FailedGuest) -> None:
        cause = "the host is forced down or lacks its storage"
        if case.task:
            cause = f"it has the task {case.task}"
        text = f"cannot yet restart server {server}, because {cause}"
        self._executor.report_once(
            Kind.STRANDED, text, server, topic=_topic(server), reason="start_postponed"
        )

    def _observe(self, instance: Any, failure: Failure, in_repair: bool) -> FailedGuest:
        server, specs = instance.uuid, instance.flavor.extra_specs
        stored = instance.system_metadata
        actions = [
            (each.action, times.seconds(each.start_time))
            for each in records.actions(self._context, server)
        ]
        powers_off = guests.watchdog_action(specs, stored) == "poweroff"
        return FailedGuest(
            failure,
            state=instance.vm_state,
            task=instance.task_state,
            here=instance.host == self._host,
            exempt=self._settings.rank(instance).exempt,
            restarts=guests.recent_restarts(actions, clock.now())
            - (server in self._announced),
            in_repair=in_repair,
            forced_down=records.forced_down(self._context, self._host),
            storage_lost=self._manager.storage.lost,
            needs_owner=guests.needs_owner(specs, stored),
            watchdog_off=self._ended_by_watchdog.get(server, powers_off),
            guest=self._domains.state(server),
        )

    def _restart(self, instance: Any, failure: Failure, step: Step) -> bool:
        """Restart the guest, and return True unless this is a dry run."""
        server, why, executor = instance.uuid, failure.value, self._executor
        label = events.server_label(instance.display_name, server)
        announce = functools.partial(add_action, server, failure.action)

        def restart() -> None:
            if step is Step.START:
                self._manager.starter.restart(instance, why, announce)
                return
            # First, so that no reset escapes the limit.
            if server not in self._announced:
                announce()
                self._announced.add(server)
            if step is Step.RESET:
                self._domains.reset(server)
            owners.mark_changed(instance)
            text = f"has reset {label}, because {why}"
            executor.report(Kind.RESTARTED, text, server, reason=why.code)
            executor.clear_alerts(_topic(server))

        if not (done := executor.write(restart)):
            text = f"would restart {label}, because {why}"
            executor.report_once(
                Kind.DRY_RUN, text, server, topic=_topic(server), reason=why.code
            )
        return done

    def _give_up(self, instance: Any, step: Step, why: Reason) -> None:
        server, verb = instance.uuid, "does not restart"
        power_off = functools.partial(self._manager.driver.power_off, instance)
        if step is Step.STOP and self._executor.write(power_off):
            verb = "stops"
        elif not self._executor.is_new(_topic(server), why.code):
            return
        kind = Kind.REFUSED if step is Step.DECLINE else Kind.GUEST_DOWN
        label = events.server_label(instance.display_name, server)
        text = f"{verb} {label}, because {why}"
        self._executor.report(kind, text, server, reason=why.code)

    def _leave(self, instance: Any, case: FailedGuest, *, stopped: bool) -> None:
        """Leave a guest as it is. If it is down, let Nova stop its server."""
        server = instance.uuid
        if down := _FOUND.get(case.guest) is case.failure:
            self._left.add(server)
        elif not stopped and case.failure in (Failure.PANIC, Failure.WATCHDOG):
            self._muted_until[server] = clock.monotonic() + _MUTE
        if (down or stopped) and self._manager.engaged:
            # Nova's own event for this may have come while keeps_active held.
            power = self._manager._get_power_state(instance)
            with contextlib.suppress(exception.InstanceNotFound):
                self._manager._sync_instance_power_state(self._context, instance, power)


def _topic(server: str) -> str:
    return f"restarts of {server}"
