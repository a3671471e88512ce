"""Deletes the volume attachments that a move or an eviction has left behind.

A host can call Cinder only with the token of a request. This service needs no service
token for it: Cinder lets an admin delete an attachment once Nova has confirmed that the
server's mapping names another.
"""

import dataclasses
import functools
from http import HTTPStatus

from nova_uniserver import clock
from nova_uniserver.cloud import attachments
from nova_uniserver.cloud.api import Api, suppress_refusal
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.repair import leftovers
from nova_uniserver.policy.repair.leftovers import VolumeAttachment
from nova_uniserver.recovery.repair.changed_servers import ChangedServers
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

_MOVES = ("live-migration", "evacuate", "migrate", "resize", "shelve", "unshelve")
# From here the compute API shows the attachment that a mapping names.
_SHOWS_ATTACHMENTS = "2.89"
# Cinder's type in the catalog is not the name by which it finds its microversion.
_CINDER_VERSION = f"{attachments.MICROVERSION}, volume {attachments.MICROVERSION}"


@dataclasses.dataclass
class LeftoverAttachments:
    compute: ComputeApi
    executor: Executor
    interval: float

    def __post_init__(self) -> None:
        self._cinder = Api(self.compute.access, "block-storage", None, _CINDER_VERSION)
        self._get = functools.partial(self._cinder.call, "GET")
        self._changes = ChangedServers(self.compute)
        self._due: set[str] = set()
        #: By server, the request of the last move after which it has been checked.
        self._checked: dict[str, str] = {}

    def run(self) -> float:
        """Check each server with volumes that has moved. Return the seconds to wait."""
        for each in self._changes.fetch(clock.now()):
            if each.state == "deleted":
                self._checked.pop(each.id, None)
            elif each.has_volumes:
                self._due.add(each.id)
        outages = []
        for server in sorted(self._due):
            topic = f"attachments of {server}"
            try:
                if self._check(server):
                    self._due.remove(server)
                    self.executor.clear_alerts(topic)
            except Refused as error:
                predicate = f"cannot clean up the attachments of server {server}"
                self.executor.report_once(
                    Kind.LEFTOVERS,
                    f"{predicate}: {error}",
                    server,
                    topic=topic,
                    reason="api_refused",
                )
            except Unreachable as error:
                # It may concern only this server's cell.
                outages.append(error)
        if outages:
            raise outages[0]
        return self.interval

    def _check(self, server_id: str) -> bool:
        """Delete the server's leftovers. Return False if it is still moving."""
        server = self.compute.server(server_id)
        # Ocata's compute API needs a translator, and has no attachments.
        if server is None or not self.compute.is_newer_than_ocata():
            return True
        moves = (a for a in self.compute.actions(server_id) if a["action"] in _MOVES)
        request = next((each["request_id"] for each in moves), None)
        if request in (None, self._checked.get(server_id)):
            return True
        if not self._is_idle(server):
            return False
        # In this order: what existed before a moment without a move, and is not named
        # after that moment, belongs to no move.
        found = attachments.of_server(self._get, server_id)
        server = self.compute.server(server_id)
        if server is None or not self._is_idle(server):
            return server is None
        path = f"/servers/{server_id}/os-volume_attachments"
        mappings = self.compute.send(_SHOWS_ATTACHMENTS, "GET", path)
        for each in mappings["volumeAttachments"]:
            of_volume, named = found.get(each["volumeId"], []), each["attachment_id"]
            if named and any(other.id != named for other in of_volume):
                self._clean(server, attachments.with_hosts(self._get, of_volume), named)
        self._checked[server_id] = str(request)
        return True

    def _is_idle(self, server: Server) -> bool:
        if server.task:
            return False
        moves = (
            leftovers.LastMove(each["status"], each["dest_compute"])
            for each in self.compute.migrations_of(server.id)
        )
        return leftovers.is_idle(server.state, None, server.host, next(moves, None))

    def _clean(self, server: Server, found: list[VolumeAttachment], named: str) -> None:
        label, executor = events.server_label(server.name, server.id), self.executor
        for each, why in leftovers.plan(found, named, server.state, server.host):
            rest = f"attachment {each.id} of volume {each.volume} of {label}"
            rest += f", because {why}"
            if why is leftovers.LEFT_BEHIND:
                delete = functools.partial(self._delete, each.id)
                executor.run(
                    delete, Kind.REPAIRED, "delete", rest, server.id, reason=why.code
                )
            else:
                executor.report_once(
                    Kind.LEFTOVERS, f"keeps {rest}", server.id, reason=why.code
                )

    def _delete(self, attachment: str) -> None:
        with suppress_refusal(HTTPStatus.NOT_FOUND):
            self._cinder.call("DELETE", f"/attachments/{attachment}")
