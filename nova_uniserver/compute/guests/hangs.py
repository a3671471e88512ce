"""Probes the guests whose owners have asked for a watch, and finds those that hang.

Nova does not tell a host that a server's metadata has changed. But each write moves the
server's time of update, which Nova's audit of resources reads once a minute. So the
host reads metadata only after a server has changed, and an idle host adds no call.
Deleting a key moves nothing, so the host also reads a watch again while it is ignored
or its guest looks hung.
"""

import collections
import dataclasses
import math
import threading
from collections.abc import Iterable
from typing import Any

from nova import objects
from oslo_utils import strutils

from nova_uniserver import clock
from nova_uniserver.cloud import records, times
from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.compute.guests import folders
from nova_uniserver.compute.guests.restarts import add_action
from nova_uniserver.policy.health import guests_watch
from nova_uniserver.policy.health.guests import Failure, GuestEvent
from nova_uniserver.policy.health.guests_watch import Probe, Watch, WatchedGuest
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# Probes at a time. Each occupies one of libvirtd's 20 workers.
MAX_PROBES = 4
# Seconds for which a guest's probes may fail or hang without an alert.
PROBE_TIMEOUT = 120.0
# Seconds within which the host's stores must answer, or they explain a hang.
STORAGE_TIMEOUT = 3.0
# Nova's times have whole seconds, so a second change can hide behind a recent one.
_ROUNDING = 2.0
_MANY = "many hung guests"


class HangWatch(Collaborator):
    """A dry run calls this too."""

    def __init__(self, manager: Any, domains: Any) -> None:
        super().__init__(manager)
        self._domains, self._rules = domains, self._settings.guests
        #: Guards the collections below.
        self._lock = threading.RLock()
        self._watched: dict[str, WatchedGuest] = {}
        #: By server, when it last booted. The others booted before this service began.
        self._boots: dict[str, float] = {}
        #: By server, the time of update that the audit has seen, and that was read.
        self._audited: dict[str, float] = {}
        self._read: dict[str, float] = {}
        #: By server, why its watch is ignored, until its owner has been told.
        self._ignored: dict[str, Reason] = {}
        #: By server, when its probe became due, and since when its probes have failed.
        self._probing: dict[str, float] = {}
        self._failing: dict[str, tuple[float, Exception]] = {}
        #: By server, since when it has counted as hung. Only the loop uses this.
        self._suspected: dict[str, float] = {}
        self._queue = collections.deque[str]()
        self._probers = 0
        self._began = clock.monotonic()

    # Which guests are watched.

    def audit(self, instances: Iterable[Any]) -> None:
        """Take the servers that Nova's audit has read, which lack their metadata."""
        audited = {each.uuid: _updated(each) for each in instances}
        with self._lock:
            for server in {*self._read, *self._watched} - audited.keys():
                self._forget(server)
            self._audited = audited
        if self._changed():
            self._manager.wake("metadata")

    def read_metadata(self) -> None:
        """Read the servers that have changed, and tell owners of ignored watches."""
        if changed := self._changed():
            found = objects.InstanceList.get_by_filters(
                self._context,
                {"uuid": changed, "deleted": False},
                expected_attrs=["metadata", "system_metadata"],
            )
            for instance in found:
                self.learn(instance)
        for server, why in self._ignored.copy().items():
            self._tell_owner(server, why)
            self._ignored.pop(server, None)

    def learn(self, instance: Any) -> None:
        """Take a server's watch from a record that has its metadata. Call nothing."""
        server, now = instance.uuid, clock.monotonic()
        agent = instance.system_metadata.get("image_hw_qemu_guest_agent")
        watch = guests_watch.parse(
            instance.metadata, has_agent=strutils.bool_from_string(agent)
        )
        with self._lock:
            settled = clock.now() - _updated(instance) > _ROUNDING
            if settled and not isinstance(watch, Reason):
                self._read[server] = _updated(instance)
            else:
                self._read[server] = -math.inf
            known = self._watched.get(server)
            if not isinstance(watch, Watch) or instance.host != self._host:
                self._watched.pop(server, None)
            elif not known or known.watch != watch:
                booted = self._boots.get(server, self._began)
                self._watched[server] = WatchedGuest(
                    watch, booted, active=now, project=instance.project_id
                )
                self._manager.wake("hangs")
            if isinstance(watch, Reason):
                self._ignore(server, watch)
            elif not known:
                self._executor.clear_alerts(_topic(server))

    def note_action(self, instance: Any) -> None:
        """Take a server on which Nova works, which may keep its guest silent."""
        self.excuse(instance.uuid)
        if "metadata" in instance and "system_metadata" in instance:
            self.learn(instance)

    def _changed(self) -> list[str]:
        with self._lock:
            seen = self._audited.items()
            return [server for server, at in seen if at > self._read.get(server, 0)]

    def _forget(self, server: str) -> None:
        for each in (self._watched, self._read, self._ignored, self._failing):
            each.pop(server, None)
        self._executor.clear_alerts(_topic(server))

    def _ignore(self, server: str, why: Reason) -> None:
        if self._executor.is_new(_topic(server), why.text):
            self._ignored[server] = why
            self._manager.wake("metadata")

    def _tell_owner(self, server: str, why: Reason) -> None:
        """List an ignored watch as an action, unless that is the last one already."""
        name = guests_watch.ignored_action(why)
        if not records.instance(self._context, server):
            return
        if name not in [a.action for a in records.actions(self._context, server)[:1]]:
            self._executor.write(lambda: add_action(server, name))
        text = f"does not watch server {server}, because {why}"
        self._executor.report(Kind.REFUSED, text, server, reason=why.code)

    # Whether they work.

    def on_event(self, server: str, event: GuestEvent) -> None:
        """Begin the guest's silence anew, and after a boot its boot time too."""
        if not self._rules.reset_hung:
            return
        with self._lock:
            self.excuse(server)
            if event in (GuestEvent.BOOTED, GuestEvent.REBOOTED):
                self._boots[server] = now = clock.monotonic()
                self._change(server, booted=now)
            elif event is GuestEvent.STOPPED:
                self._boots.pop(server, None)

    def excuse(self, server: str) -> None:
        """Give the guest its whole timeout again."""
        self._change(server, active=clock.monotonic())

    def postpone(self, server: str) -> None:
        """Judge the guest again after its timeout. Its silence goes on."""
        self._change(server, shielded=clock.monotonic())

    def is_hung(self, server: str) -> bool:
        guest = self._watched.get(server)
        return bool(guest and guests_watch.is_hung(guest, self._rules))

    def run(self) -> float | None:
        """Judge the last probes, and begin the next. It waits for none of them."""
        with self._lock:
            watched = dict(self._watched)
        self._apply_guard(watched)
        now, hung = clock.monotonic(), filter(self.is_hung, watched)
        self._suspected = {each: self._suspected.get(each, now) for each in hung}
        for server, since in self._suspected.items():
            if self._manager.storage.answered_since(server, since):
                self._manager.restarts.record_failure(
                    server, watched[server].watch.failure
                )
            elif now - since > STORAGE_TIMEOUT:
                self.postpone(server)
        for server, guest in watched.items():
            if why := guests_watch.missing_agent(guest, self._rules):
                self._ignore(server, why)
            self._check_probes(server)
        self._begin_probes(watched)
        return self._rules.watch_interval if watched else None

    def _apply_guard(self, watched: dict[str, WatchedGuest]) -> None:
        rules, many = self._rules, False
        for server, guest in watched.items():
            if not guests_watch.looks_hung(guest, rules):
                continue
            with self._lock:
                self._read[server] = -math.inf
            why = guests_watch.many_hung(guest, watched.values(), rules)
            if why or self._manager.storage.fails_for(server):
                self.postpone(server)
            if why:
                many = True
                self._report_many(guest, why)
        if not many:
            self._executor.clear_alerts(_MANY)

    def _report_many(self, guest: WatchedGuest, why: Reason) -> None:
        if self._executor.is_new(_MANY, "suspected"):
            # Their owner may have ended these watches.
            self._manager.wake("metadata")
        # One missed ping of each guest is no cause for an alert.
        due = guests_watch.silence(guest, self._rules) >= guest.watch.timeout
        if due and self._executor.is_new(_MANY):
            text = f"holds back its resets, because {why}"
            self._executor.report(Kind.GUEST_DOWN, text, reason=why.code)

    def _check_probes(self, server: str) -> None:
        now = clock.monotonic()
        stuck = self._probing.get(server, now), "its probe does not end"
        since, cause = self._failing.get(server, stuck)
        if now - since > PROBE_TIMEOUT and self._executor.is_new(f"probe of {server}"):
            text = f"cannot tell whether server {server} hangs: {cause}"
            self._executor.report(Kind.FAULT, text, server, reason="guest_probe")

    def _begin_probes(self, servers: Iterable[str]) -> None:
        with self._lock:
            for server in servers:
                if server not in self._probing:
                    self._probing[server] = clock.monotonic()
                    self._queue.append(server)
            for _ in range(min(len(self._queue), MAX_PROBES - self._probers)):
                threading.Thread(
                    target=self._probe_all, name="uniserver-probe", daemon=True
                ).start()
                self._probers += 1

    def _probe_all(self) -> None:
        while server := self._next_probe():
            began = clock.monotonic()
            probe = self._probe(server)
            with self._lock:
                del self._probing[server]
                if guest := self._watched.get(server):
                    self._watched[server] = guests_watch.observe(
                        guest, probe, began, clock.monotonic()
                    )

    def _next_probe(self) -> str | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._probers -= 1
            return None

    def _probe(self, server: str) -> Probe | None:
        guest, probe = self._watched.get(server), None
        try:
            if guest and guest.watch.failure is Failure.HANG_AGENT:
                probe = self._domains.probe_agent(server)
            elif guest:
                log = folders.of(server) / "console.log"
                probe = self._domains.probe_output(server, log)
        except Exception as error:
            events.LOG.debug("Cannot probe server %s: %s", server, error)
            self._failing.setdefault(server, (clock.monotonic(), error))
        else:
            self._failing.pop(server, None)
            self._executor.clear_alerts(f"probe of {server}")
        return probe

    def _change(self, server: str, **times: Any) -> None:
        with self._lock:
            if guest := self._watched.get(server):
                self._watched[server] = dataclasses.replace(guest, **times)


def _updated(instance: Any) -> float:
    return times.seconds(instance.updated_at or instance.created_at)


def _topic(server: str) -> str:
    return f"watch of {server}"
