"""Boots servers with ports and volumes, and finds out what is wrong with them.

It asks Cinder, Neutron, Ceph and the guests themselves, and nothing of the product.
"""

import dataclasses
import enum
from collections.abc import Collection
from typing import Any

from tools.labcloud import population
from tools.labcloud.ceph_profile import ceph, network, options
from tools.labcloud.client import HOST, Client
from tools.labcloud.linux_guest import records
from tools.labcloud.linux_guest.records import Record
from tools.labcloud.plan import LabError, Plan
from tools.labcloud.waiting import until


class Kind(enum.Enum):
    RBD_ROOT = "rbd-root"
    VOLUME_ROOT = "volume-root"
    ATTACHED_VOLUME = "attached-volume"


@dataclasses.dataclass(frozen=True)
class Server:
    id: str
    kind: Kind
    port: str
    address: str
    #: By the guest's name for the disk.
    volumes: dict[str, str]

    @property
    def disks(self) -> set[str]:
        return {"vda", *self.volumes}

    def rbd_image(self, disk: str) -> tuple[str, str]:
        """Return the pool and the name of one of its disks."""
        if disk in self.volumes:
            return ceph.VOLUMES, f"volume-{self.volumes[disk]}"
        return ceph.DISKS, f"{self.id}_disk"


class Servers:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._admin = plan, Client(plan)
        # Neutron shows a port's bindings only to a service.
        self._service = Client.of(plan, "nova")
        self._image = population.image_ids(self._admin)[0]
        self._network = population.network_id(self._admin)

    def create_volume(self, **fields: Any) -> str:
        made = self._admin.create("volumev3", "/volumes", "volume", size=1, **fields)
        busy = ("creating", "downloading")
        until(lambda: self.volume(made["id"])["status"] not in busy, "a volume")
        if (status := self.volume(made["id"])["status"]) != "available":
            raise LabError(f"volume {made['id']} is {status}")
        return str(made["id"])

    def volume(self, volume: str) -> dict[str, Any]:
        return dict(self._admin.call("volumev3", "GET", f"/volumes/{volume}")["volume"])

    def boot(self, kind: Kind, flavor: str, volume: str = "", **more: Any) -> Server:
        """Boot a server and wait until it is ACTIVE. `volume` replaces a new one."""
        image, volumes = self._image, {}
        if kind is Kind.VOLUME_ROOT:
            image, volumes = "", {"vda": volume or self.create_volume(imageRef=image)}
        elif kind is Kind.ATTACHED_VOLUME:
            volumes = {"vdb": volume or self.create_volume()}
        mappings = [
            {
                "uuid": each,
                "source_type": "volume",
                "destination_type": "volume",
                "boot_index": 0 if disk == "vda" else -1,
            }
            for disk, each in volumes.items()
        ]
        if image:
            root = {"source_type": "image", "destination_type": "local"}
            mappings.append({"uuid": image, "boot_index": 0, **root})
        server = self._admin.boot(
            flavor,
            image,
            name=kind.value,
            networks=[{"uuid": self._network}],
            block_device_mapping_v2=mappings,
            **more,
        )
        if (found := self._admin.await_idle(server))["status"] != "ACTIVE":
            raise LabError(
                f"server {server} is {found['status']}: {found.get('fault')}"
            )
        path = f"/v2.0/ports?device_id={server}"
        (port,) = self._admin.call("network", "GET", path)["ports"]
        address = port["fixed_ips"][0]["ip_address"]
        return Server(server, kind, port["id"], address, volumes)

    def answers(self, server: Server) -> bool:
        return network.answers(server.address)

    def lost_records(
        self, server: Server, acknowledged: Collection[Record]
    ) -> set[Record]:
        """Return those of the records that are not on the server's disks."""
        cluster, offset = ceph.Cluster(), records.area_offset(server.id)
        missing = set(acknowledged)
        for disk in server.disks:
            volume = server.volumes.get(disk)
            encrypted = volume and self.volume(volume)["encrypted"]
            key = options.volume_key(self._plan) if encrypted else None
            area = cluster.read(*server.rbd_image(disk), offset, records.AREA, key)
            missing -= records.stored(disk, area)
        return missing

    def leaks(self, server: Server) -> list[str]:
        """Describe each volume and port that is not connected to its host alone."""
        host = self._admin.server(server.id)[HOST]
        found = {f"port {server.port}": (self._bindings(server), [(host, "ACTIVE")])}
        for volume in server.volumes.values():
            attachments = self._attachments(server, volume)
            found[f"volume {volume}"] = (attachments, [(host, "attached")])
        return [
            f"{name} of {server.id} on {host} has {actual}"
            for name, (actual, expected) in found.items()
            if actual != expected
        ]

    def _bindings(self, server: Server) -> list[tuple[str | None, str]]:
        path = f"/v2.0/ports/{server.port}"
        found = self._service.call("network", "GET", f"{path}/bindings")["bindings"]
        return [
            (each["host"], "migrating" if "migrating_to" in profile else each["status"])
            for each in found
            for profile in [each["profile"] or {}]
        ]

    def _attachments(self, server: Server, volume: str) -> list[tuple[str | None, str]]:
        path = f"/attachments?all_tenants=1&volume_id={volume}&instance_id={server.id}"
        found = self._admin.call("volumev3", "GET", path)["attachments"]
        hosts = {
            each["attachment_id"]: each["host_name"]
            for each in self.volume(volume)["attachments"]
        }
        path = f"/servers/{server.id}/os-volume_attachments/{volume}"
        novas = self._admin.call("compute", "GET", path)["volumeAttachment"]
        return [
            (
                hosts.get(each["id"]),
                each["status"]
                if each["id"] == novas["attachment_id"]
                else "unknown to Nova",
            )
            for each in found
        ]
