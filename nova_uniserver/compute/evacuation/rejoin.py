"""Holds a host that starts while it is forced down, until it is released.

All of this happens before Nova takes requests or reads a server, so nothing can
start a guest meanwhile.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from nova import objects

from nova_uniserver import clock
from nova_uniserver.cloud import records
from nova_uniserver.cloud.marks import no_guests
from nova_uniserver.compat import abilities
from nova_uniserver.compute import files
from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.compute.evacuation import outages
from nova_uniserver.compute.migration import connections
from nova_uniserver.policy.migrations import COPYING, EVACUATION, QUEUED, STARTING
from nova_uniserver.policy.repair import evacuations
from nova_uniserver.policy.repair.evacuations import RejoinStep
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.outage import Outage

# Seconds between two polls. Each sends a heartbeat.
INTERVAL = 1.0
# Nova's clean-up takes an evacuation with one of these statuses for a success.
_UNCLEANED = (*STARTING, "done")


class RejoinGate(Collaborator):
    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        #: It lets a successor finish what a kill cuts short.
        self._note = self._settings.state_file.with_suffix(".held")
        #: Set when the service stops.
        self.abandoned = threading.Event()
        self.held = False
        self._last_beat = 0.0

    def begin(self, service: Any = None) -> None:
        """Note whether the host is held. Take Nova's record of it, if Nova has one.

        Nova goes on with that record, whose count of heartbeats must be right.
        """
        self._service = service = service or records.service(self._context, self._host)
        if service and service.forced_down:
            files.touch(self._note)
        self.held = bool(service and (service.forced_down or self._note.exists()))

    def end(self) -> None:
        if self.held:
            self._note.unlink(missing_ok=True)

    def clean_up(self, nova: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Run Nova's clean-up of evacuated servers, and wait if the host is held.

        Return the evacuations that Nova has dealt with, by server.
        """
        self._clean_up = nova
        self._close_outdated_evacuations()
        return self._wait() if self.held else nova()

    def check_forced_down(self) -> bool:
        """Send a heartbeat, and return whether the host is forced down by now.

        The heartbeat calls off a fence that has not begun, and makes Nova refuse to
        evacuate from a host that is not forced down.
        """
        if not (self._service and self._beat().forced_down):
            return False
        self.begin(self._service)
        return True

    def wait_if_forced_down(self) -> None:
        """Hold the host if a fence has been decided while its service starts."""
        if self.check_forced_down():
            self._wait()

    def beat_if_due(self) -> None:
        """Send a heartbeat if one is due. An outage is for other steps to report."""
        if self._service and clock.monotonic() - self._last_beat >= INTERVAL:
            with contextlib.suppress(Exception):
                self._beat()

    def _wait(self) -> dict[str, Any]:
        text = "starts no guest, because it is forced down"
        self._executor.report(Kind.HELD, text, reason="forced_down")
        outage = Outage(
            f"Host {self._host}", "clean up", reason="rejoin", host=self._host
        )
        evacuated: dict[str, Any] = {}
        while True:
            try:
                # Read first: an evacuation can begin until the flag is cleared.
                released = not self._beat().forced_down
                if idle := self._close_lost_moves():
                    evacuated |= self._remove_old_guests(released=released)
            except Exception as error:
                outage.failed(error)
            else:
                outage.worked()
                if released and idle:
                    break
            if self.abandoned.wait(INTERVAL):
                raise SystemExit
        text = "starts its guests, as it is no longer forced down"
        self._executor.report(Kind.RELEASED, text, reason="not_forced_down")
        return evacuated

    def _remove_old_guests(self, *, released: bool) -> dict[str, Any]:
        """Run Nova's clean-up, and then have this host's block in Ceph lifted, if any.

        For a server that has been deleted, Nova ends the guest and then calls Ceph.
        """
        try:
            evacuated = self._clean_up()
        except Exception as error:
            if outages.explains(error, ()):
                self._report_no_guests()
            raise
        if not released:
            self._report_no_guests()
        return evacuated

    def _report_no_guests(self) -> None:
        """Tell the recovery service that no guest runs here, if that is so."""
        if not abilities.CLAIMS:
            return
        manager = self._manager
        for server in manager.driver.list_instance_uuids():
            # Nova's record of the server may have been archived.
            state = manager._get_power_state(objects.Instance(uuid=server))
            if state not in connections.DOWN:
                return
        for node in records.nodes(self._context, self._host):
            node.cpu_info = no_guests.attach(node.cpu_info)
            node.save()

    def _beat(self) -> Any:
        """Send a heartbeat, and return the service's record, which saving rereads."""
        self._last_beat = clock.monotonic()
        self._service.report_count += 1
        self._service.save()
        return self._service

    def _close_outdated_evacuations(self) -> None:
        """Close the evacuations from here of each server that has since come back."""
        for move in self._moves_away(_UNCLEANED, migration_type=EVACUATION):
            server = records.server(self._context, move.instance_uuid)
            if server and server.host == self._host:
                moves = records.history(self._context, move.instance_uuid)
                facts = records.migration_facts(move)
                if status := evacuations.status_after_return(facts, moves):
                    records.set_status(move, status)

    def _close_lost_moves(self) -> bool:
        """Close the moves that came to nothing. Return False during an evacuation."""
        context, idle = self._context, True
        for move in self._moves_away((*_UNCLEANED, *QUEUED, *COPYING)):
            if not (server := records.server(context, move.instance_uuid)):
                continue
            up = records.known_forced_down(context, move.dest_compute) is False
            moves = records.history(context, move.instance_uuid)
            facts = records.migration_facts(move)
            step = evacuations.at_rejoin(facts, server, moves, destination_up=up)
            idle = idle and step is not RejoinStep.WAIT
            if step is RejoinStep.MARK_FAILED:
                records.set_status(move, "error")
        return idle

    def _moves_away(self, statuses: tuple[str, ...], **filters: str) -> list[Any]:
        here, status = self._host, list(statuses)
        return records.migrations(
            self._context, None, source_compute=here, status=status, **filters
        )
