"""A server, as the compute API shows it to an admin."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from nova_uniserver.policy import capabilities, notices, priority
from nova_uniserver.policy.capabilities import Environment, Features
from nova_uniserver.policy.scheduling import victims
from nova_uniserver.policy.scheduling.victims import Resident

# Nova's power states.
_RUNNING, _PAUSED, _SHUTDOWN, _CRASHED = 1, 3, 4, 6


@dataclasses.dataclass(frozen=True)
class Server:
    id: str
    name: str
    project: str
    user: str
    #: Nova's vm_state and task_state.
    state: str
    task: str | None
    #: The name of its host's provider in placement.
    node: str | None
    host: str | None
    power: int
    locked: bool
    #: For a server that has an image, only ComputeApi.with_root_disk() can tell.
    boots_from_volume: bool = dataclasses.field(compare=False)
    flavor: Mapping[str, Any]
    updated: str
    root_device: str | None = None
    #: A list of servers shows no volumes if its query for them fails.
    has_volumes: bool = dataclasses.field(default=False, compare=False)
    #: The message of its last fault, while it is in ERROR.
    fault: str = dataclasses.field(default="", compare=False)
    #: When it last started on a host, or "".
    launched: str = ""
    #: The ID of the image that it was booted or last rebuilt from, or "".
    image: str = ""
    trusted_certificates: bool = False
    #: From its metadata, where its owner can write anything.
    notice: str = dataclasses.field(default="", compare=False)
    owner_wants_notices: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def from_view(cls, view: Mapping[str, Any]) -> Self:
        metadata = view.get("metadata") or {}
        return cls(
            id=view["id"],
            name=view["name"],
            project=view["tenant_id"],
            user=view["user_id"],
            state=view["OS-EXT-STS:vm_state"],
            task=view["OS-EXT-STS:task_state"],
            node=view["OS-EXT-SRV-ATTR:hypervisor_hostname"],
            host=view["OS-EXT-SRV-ATTR:host"],
            power=view["OS-EXT-STS:power_state"],
            locked=view["locked"],
            boots_from_volume=not view["image"],
            flavor=view["flavor"],
            updated=view["updated"],
            root_device=view["OS-EXT-SRV-ATTR:root_device_name"],
            has_volumes=bool(view["os-extended-volumes:volumes_attached"]),
            fault=view.get("fault", {}).get("message", ""),
            launched=view.get("OS-SRV-USG:launched_at") or "",
            image=view["image"]["id"] if view["image"] else "",
            trusted_certificates=bool(view.get("trusted_image_certificates")),
            notice=metadata.get(notices.KEY, ""),
            owner_wants_notices=notices.is_true(metadata.get(notices.OPT_IN, "")),
        )

    @property
    def running(self) -> bool:
        return self.power == _RUNNING

    @property
    def paused(self) -> bool:
        return self.power == _PAUSED

    @property
    def pci_aliases(self) -> set[str]:
        """Return the names of the passthrough devices that its flavor requests."""
        requests = self.extra_specs.get("pci_passthrough:alias", "").split(",")
        return {each.partition(":")[0].strip() for each in requests if each}

    @property
    def off(self) -> bool:
        """Whether its guest is off. In an evacuation it has no power state at all."""
        if self.state == "active":
            return self.power in (_SHUTDOWN, _CRASHED)
        return not self.running

    @property
    def on_volumes(self) -> bool:
        """Whether its root disk is a volume, and it has no ephemeral disk."""
        return self.boots_from_volume and not self.flavor["ephemeral"]

    @property
    def extra_specs(self) -> Mapping[str, str]:
        return dict(self.flavor.get("extra_specs", {}))

    @property
    def wants_notices(self) -> bool:
        return notices.wanted(self.extra_specs, by_owner=self.owner_wants_notices)

    def rank(self, settings: priority.PrioritySettings) -> priority.Rank:
        name = self.flavor["original_name"]
        return priority.rank(name, self.extra_specs, self.project, settings)

    def features(self, image: Mapping[str, str] | None = None) -> Features:
        """Return the features in this view and its image. FeatureReader finds more."""
        return dataclasses.replace(
            capabilities.features(
                self.flavor["ephemeral"], self.extra_specs, image or {}
            ),
            trusted_certificates=self.trusted_certificates,
            long_name=len(self.name or "") > capabilities.LONGEST_NAME,
            root_on_volume=self.boots_from_volume,
        )

    def resident(
        self,
        settings: priority.PrioritySettings,
        environment: Environment | None = None,
        features: Features | None = None,
    ) -> Resident:
        """Return the facts that decide whether the server may be evicted."""
        return Resident(
            self.id,
            self.name,
            self.rank(settings),
            busy=victims.busy(self.state, self.task, guest_on=self.running),
            locked=self.locked,
            obstacle=capabilities.shelve(
                self.state, features or self.features(), environment or Environment()
            ),
            project=self.project,
        )
