"""Reads from Nova and Cinder where the disks of a host's servers are."""

import contextlib
import ipaddress
import random
from collections.abc import Iterator
from typing import Any

from nova_uniserver.cloud import attachments
from nova_uniserver.cloud.api import Api
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.recovery import blocklist
from nova_uniserver.policy.recovery.blocklist import Disk, Guest
from nova_uniserver.policy.scheduling import stores
from nova_uniserver.recovery.fencing.agents import AgentFailed
from nova_uniserver.recovery.fencing.blocklist import ceph
from nova_uniserver.recovery.fencing.devices import Device

# Cinder's type in the catalog is not the name by which it finds its microversion.
_CINDER_VERSION = f"{attachments.MICROVERSION}, volume {attachments.MICROVERSION}"
# The servers of a living host whose watches are read.
_SAMPLE = 3


class DiskReader:
    """Reads one host's servers, for one decision."""

    def __init__(self, compute: ComputeApi, summary: HostSummary | None) -> None:
        if not (summary and summary.reports_no_guests):
            raise AgentFailed(
                "its block could never be lifted, since the host runs stock Nova, an "
                "older release or a dry run"
            )
        self._compute, self._store = compute, summary.status.store
        self._cinder = Api(compute.access, "block-storage", None, _CINDER_VERSION)
        #: Each further call would wait as long.
        self._cinder_outage: Unreachable | None = None

    def guest(self, server: Server) -> Guest:
        """Return all of the server's disks, or why they are not known."""
        try:
            disks = [*self._own_disks(server), *self._volumes(server)]
        except (Refused, Unreachable) as error:
            return Guest(server.running, error=str(error))
        return Guest(server.running, disks)

    def proves_address(self, host: str, device: Device, timeout: float) -> bool | None:
        """Return whether the guests' watches come from the device's address, if any."""
        idle = [s for s in self._compute.servers_on(host) if s.running and not s.task]
        guests = list(map(self.guest, random.sample(idle, min(_SAMPLE, len(idle)))))
        errors = [each.error for each in guests]
        proof = None
        if names := blocklist.image_names(guests):
            view = ceph.view(device, names, timeout)
            errors += (each.error for each in view.images.values())
            proof = blocklist.proves_address(guests, view)
        if proof is None and any(errors):
            raise AgentFailed(max(errors))
        if proof:
            ceph.check_rights(device, timeout)
        return proof

    def _own_disks(self, server: Server) -> Iterator[Disk]:
        """Yield the disks that Nova has made, which are all in the host's store."""
        view = self._compute.call("GET", f"/servers/{server.id}")["server"]
        on_volume = self._compute.with_root_disk(server).boots_from_volume
        flavor = server.flavor
        pool, _, fsid = self._store.partition(":")[2].partition("@")
        for label, present, *names in (
            ("its root disk", not on_volume, "disk"),
            ("its ephemeral disk", flavor["ephemeral"], "disk.eph0", "disk.local"),
            ("its swap disk", flavor["swap"], "disk.swap"),
            ("its config drive", view["config_drive"], "disk.config"),
        ):
            if present and pool and stores.is_rbd(self._store):
                images = tuple(f"{pool}/{server.id}_{name}" for name in names)
                yield Disk(label, images, frozenset(filter(None, [fsid.lower()])))
            elif present:
                yield Disk(label)

    def _volumes(self, server: Server) -> Iterator[Disk]:
        path = f"/servers/{server.id}/os-volume_attachments"
        mappings = self._compute.call("GET", path)["volumeAttachments"]
        if not mappings:
            return
        path = f"/attachments/detail?instance_id={server.id}&all_tenants=1"
        views = self._from_cinder(path)["attachments"]
        for volume in (each["volumeId"] for each in mappings):
            label = f"its volume {volume}"
            own = [
                each
                for each in views
                if (each["instance"], each["volume_id"]) == (server.id, volume)
            ]
            if not own:
                yield Disk(label)
            # No host is connected through an attachment that is only reserved.
            for each in (each for each in own if each["status"] != "reserved"):
                yield self._volume(label, volume, each.get("connection_info") or {})

    def _volume(self, label: str, volume: str, connection: dict[str, Any]) -> Disk:
        if connection.get("driver_volume_type") != "rbd":
            return Disk(label)
        monitors = frozenset(map(_spelling, connection.get("hosts") or ()))
        shared = self._from_cinder(f"/volumes/{volume}")["volume"].get("multiattach")
        return Disk(label, (connection.get("name", ""),), monitors, bool(shared))

    def _from_cinder(self, path: str) -> Any:
        if self._cinder_outage:
            raise self._cinder_outage
        try:
            return self._cinder.call("GET", path)
        except Unreachable as error:
            self._cinder_outage = error
            raise


def _spelling(address: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(address.strip("[]")))
    return address
