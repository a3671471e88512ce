"""Holds a host that starts while it is forced down, until it is released.

All of this happens before Nova takes requests or looks at a server, so nothing can
start a guest meanwhile.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nova import exception

from nova_uniserver.cloud import records
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.outage import Outage

# Seconds between two looks. Each sends a heartbeat.
INTERVAL = 1.0
_OPEN = ["accepted", "pre-migrating", "queued", "preparing", "running", "done"]
_ARRIVED = ("done", "completed", "finished", "confirmed")


class RejoinGate:
    def __init__(self, manager: Any, context: Any, note: Path) -> None:
        """The note is a file that lets a successor finish what a kill cuts short."""
        self._manager, self._context, self._note = manager, context, note
        self._host = manager.host
        self.abandoned = threading.Event()
        self.held = False
        self._last_beat = 0.0

    def begin(self, service: Any) -> None:
        self._service = service
        if service and service.forced_down:
            # A full disk must not let the host past its hold.
            with contextlib.suppress(OSError):
                self._note.parent.mkdir(parents=True, exist_ok=True)
                self._note.touch()
        self.held = bool(service and (service.forced_down or self._note.exists()))

    def end(self) -> None:
        if self.held:
            self._note.unlink(missing_ok=True)

    def clean_up(self, nova: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Run Nova's clean-up of evacuated servers, and wait if the host is held.

        Returns the evacuations that Nova has dealt with, by server.
        """
        self._clean_up = nova
        self._close_outdated_evacuations()
        return self._wait() if self.held else nova()

    def check_forced_down(self) -> bool:
        """Send a heartbeat, and return whether the host is forced down by now.

        The heartbeat calls off a fence that has not begun, and makes Nova refuse to
        evacuate from a host that is not forced down.
        """
        if not (self._service and self.beat().forced_down):
            return False
        self.begin(self._service)
        return True

    def wait_if_forced_down(self) -> None:
        """Hold the host if a fence has been decided while its service starts."""
        if self.check_forced_down():
            self._wait()

    def keep_beating(self) -> None:
        """Send a heartbeat if one is due. An outage is for other steps to report."""
        if self._service and time.monotonic() - self._last_beat >= INTERVAL:
            with contextlib.suppress(Exception):
                self.beat()

    def _wait(self) -> dict[str, Any]:
        self._say(Kind.HELD, "starts no guest, because it is forced down")
        outage = Outage(f"Host {self._host}", "clean up", host=self._host)
        evacuated: dict[str, Any] = {}
        while True:
            try:
                # Read first: an evacuation can begin until the flag is cleared.
                released = not self.beat().forced_down
                if settled := self._close_lost_moves():
                    evacuated |= self._clean_up()
            except Exception as error:
                outage.failed(error)
            else:
                outage.worked()
                if released and settled:
                    break
            if self.abandoned.wait(INTERVAL):
                raise SystemExit
        self._say(Kind.RELEASED, "starts its guests, as it is no longer forced down")
        return evacuated

    def beat(self) -> Any:
        """Tells the recovery service that the host is back. Saving also rereads."""
        self._last_beat = time.monotonic()
        self._service.report_count += 1
        self._service.save()
        return self._service

    def _close_outdated_evacuations(self) -> None:
        """Close the evacuations from here of each server that has since come back.

        Nova closes only one record for each server at a start. At a later start it
        would destroy the guest for another, and drop its allocation.
        """
        for move in records.migrations(
            self._context,
            source_compute=self._host,
            migration_type="evacuation",
            status=["accepted", "pre-migrating", "done"],
        ):
            instance = records.instance(self._context, move.instance_uuid)
            if not (instance and instance.host == self._host):
                continue
            moves = records.migrations(self._context, instance_uuid=instance.uuid)
            if any(each.id >= move.id and each.status in _ARRIVED for each in moves):
                move.status = "completed" if move.status == "done" else "error"
                move.save()

    def _close_lost_moves(self) -> bool:
        """False while a server is being evacuated.

        Nova's clean-up takes any open evacuation for a success, and would destroy a
        server that has never left.
        """
        settled = True
        for move in records.migrations(
            self._context, source_compute=self._host, status=_OPEN
        ):
            instance = records.instance(self._context, move.instance_uuid)
            if instance is None:
                continue
            here = instance.host == self._host
            if move.migration_type != "evacuation":
                lost = self._overtaken(move)
            elif here and (instance.task_state or "").startswith("rebuild"):
                settled = lost = False
            elif (
                here
                and move.status == "pre-migrating"
                and self._alive(move.dest_compute)
            ):
                # Nova clears the task just before it gives the server its new host.
                settled = lost = False
            else:
                lost = here
            if lost:
                move.status = "error"
                move.save()
        return settled

    def _overtaken(self, move: Any) -> bool:
        last = records.newest_migration(
            self._context, move.instance_uuid, migration_type="evacuation"
        )
        return bool(last and last.id > move.id)

    def _alive(self, host: str) -> bool:
        try:
            return not records.forced_down(self._context, host)
        except exception.ComputeHostNotFound:
            return False

    def _say(self, kind: Kind, predicate: str) -> None:
        events.emit(kind, f"Host {self._host} {predicate}", host=self._host)
