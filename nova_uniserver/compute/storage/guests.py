"""Examines the guests of a store that fails, and resumes them when it answers."""

import dataclasses
import functools
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any

from nova_uniserver import clock
from nova_uniserver.cloud import records
from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.compute.storage.stores import WatchedStore
from nova_uniserver.policy.health import storage
from nova_uniserver.policy.health.storage import Disk, Guest, GuestHistory, GuestSample
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.reporting.events import Kind

if TYPE_CHECKING:
    from nova_uniserver.compat.libvirt_disks import LibvirtDisks

# How many calls to QEMU may hang. libvirtd serves five calls of a connection at a time.
_MAX_HUNG = 2
# In probe intervals: the longest wait between two tries to resume one guest.
_MAX_BACKOFF = 60


class GuestExaminer:
    def __init__(self, libvirt: "LibvirtDisks", interval: float) -> None:
        self._libvirt, self._interval = libvirt, interval
        self._histories: Mapping[str, GuestHistory] = {}
        #: By server, the readings that have not ended in time.
        self._hung: dict[str, futures.Future[GuestSample]] = {}

    def examine(
        self, guests: Mapping[str, Guest], failing: Collection[WatchedStore]
    ) -> Mapping[str, GuestHistory]:
        """Read each guest's disks on these stores, and return the guests' histories."""
        self._hung = {s: call for s, call in self._hung.items() if not call.done()}
        self._histories = {
            server: storage.follow(
                self._histories.get(server),
                self._sample(server, guest, failing),
                clock.monotonic(),
            )
            for server, guest in (guests.items() if failing else ())
        }
        return self._histories

    def _sample(
        self, server: str, guest: Guest, failing: Collection[WatchedStore]
    ) -> GuestSample:
        disks = {d: s for d in guest.disks for s in failing if s.probe.holds(d)}
        if not disks:
            return GuestSample(boots_there=False)
        last_error = functools.partial(self._libvirt.last_error, server)
        before = self._histories.get(server)
        # Progress is dated by the sample that has shown it.
        worked = before.progressed - self._interval if before else -math.inf
        failed = any(last_error(d) > max(s.answered, worked) for d, s in disks.items())
        sample = GuestSample(
            guest.disks[0] in disks,
            failed=failed or guest.paused_by_error,
            blocked=self._libvirt.blocked(server),
        )
        if sample.blocked > self._interval / 2 or server in self._hung:
            return sample
        if len(self._hung) >= _MAX_HUNG:
            waiting = self._libvirt.waiting_threads(server)
            return sample._replace(unread=True, waiting=waiting)
        call = futures.Future[GuestSample]()

        def read() -> None:
            try:
                call.set_result(self._with_requests(server, disks, sample))
            except Exception as error:
                call.set_exception(error)

        threading.Thread(target=read, name="uniserver-qemu", daemon=True).start()
        if futures.wait([call], self._interval / 2).done:
            return call.result()
        self._hung[server] = call
        return sample

    def _with_requests(
        self, server: str, disks: Collection[Disk], sample: GuestSample
    ) -> GuestSample:
        before, count = (
            self._histories.get(server),
            self._libvirt.completed(server, disks),
        )
        # libvirt logs a guest as tainted once its queues have been read.
        if before and before.completed == count and not sample.failed:
            sample = sample._replace(waiting=self._libvirt.waiting(server, disks))
        return sample._replace(completed=count)


@dataclasses.dataclass
class _Pause:
    #: The guest's stores must have answered after this time.
    not_before: float
    tries: int = 0


class GuestResumer(Collaborator):
    def __init__(self, manager: Any, libvirt: "LibvirtDisks", interval: float) -> None:
        super().__init__(manager)
        self._libvirt, self._interval = libvirt, interval
        self._pauses: dict[str, _Pause] = {}

    def run(self, guests: Mapping[str, Guest], stores: Sequence[WatchedStore]) -> None:
        """Resume each guest that an I/O error has paused, once its stores answer.

        If its disk is still full, QEMU pauses it again, and the tries become rarer. So
        they do after a failure, which therefore cannot hold up the other guests.
        """
        now = clock.monotonic()
        for server, pause in list(self._pauses.items()):
            paused = server in guests and guests[server].paused_by_error
            if not paused and now > pause.not_before + self._interval:
                del self._pauses[server]
                self._executor.clear_alerts(_topic(server))
        for server, guest in guests.items():
            if not guest.paused_by_error:
                continue
            pause = self._pauses.setdefault(server, _Pause(now))
            used = [s for s in stores if any(map(s.probe.holds, guest.disks))]
            answers = (s.answered > pause.not_before for s in used if s.informative)
            if used and all(answers) and now >= pause.not_before:
                pause.tries += 1
                pause.not_before = (
                    now + min(2**pause.tries, _MAX_BACKOFF) * self._interval
                )
                self._resume(server)

    def _resume(self, server: str) -> None:
        executor, topic = self._executor, _topic(server)
        if obstacle := self._obstacle(server):
            text = f"does not resume server {server} after its I/O error, as {obstacle}"
            executor.report_once(
                Kind.WAITING, text, server, None, topic, reason=obstacle.code
            )
            return
        text = f"server {server}, which QEMU has paused, because its storage answers"
        kind, verb = Kind.RESUMED, "resumes"
        if executor.dry_run:
            kind, verb = Kind.DRY_RUN, "would resume"
        elif not self._libvirt.resume(server):
            return
        executor.report_once(
            kind, f"{verb} {text}", server, None, topic, reason="store_back"
        )
        # Its owner's request finds a paused guest, and so changes nothing in libvirt.
        record = records.server(self._context, server)
        if record and not executor.dry_run and storage.is_to_pause(record):
            self._libvirt.pause(server)

    def _obstacle(self, server: str) -> Reason | None:
        context = self._context
        forced_down = records.forced_down(context, self._host)
        move = records.last_move(context, server)
        record = records.server(context, server)
        return storage.resume_obstacle(
            self._host, record, move, forced_down=forced_down
        )


def _topic(server: str) -> str:
    return f"pause of {server}"
