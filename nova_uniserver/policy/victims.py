"""Which servers may be evicted."""

import dataclasses
from collections.abc import Mapping

from nova_uniserver.policy.preemption import PreemptionSettings
from nova_uniserver.policy.priority import Rank


@dataclasses.dataclass(frozen=True, slots=True)
class Resident:
    """A server on a host that a newcomer wants."""

    id: str
    name: str
    rank: Rank
    #: Active, and its guest is on. Restoring would start any other.
    running: bool = True
    busy: bool = False
    locked: bool = False
    #: Shelving would lose a disk of it, or is refused by Nova.
    unshelvable: bool = False
    project: str = ""


def unshelvable(ephemeral_gb: int, extra_specs: Mapping[str, str]) -> bool:
    """By its flavor."""
    devices = ("accel:device_profile", "hw:pmem", "hw:tpm_version")
    return bool(ephemeral_gb or extra_specs.keys() & devices)


def evictable(resident: Resident, newcomer: Rank, settings: PreemptionSettings) -> bool:
    rank = resident.rank
    return (
        rank.marked
        and not rank.exempt
        and rank.priority <= settings.max_evictable_priority
        and rank.priority < newcomer.priority
        and resident.running
        and not (resident.busy or resident.locked or resident.unshelvable)
    )
