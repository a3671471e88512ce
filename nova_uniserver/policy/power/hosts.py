"""The hosts, servers and unmet requests that parking decides on."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery.what_if import ServerGroup
from nova_uniserver.policy.scheduling.eviction_plan import Resources, total
from nova_uniserver.policy.scheduling.placement import HostStatus


class Server(NamedTuple):
    """A server, or anything else that holds room. Count one that moves only once."""

    id: str
    resources: Resources
    rank: Rank
    #: False if we would not migrate it. Its host is then not parked.
    movable: bool = True
    #: The only hosts that may take it, if not all of its pool may.
    hosts: Collection[str] | None = None
    group: ServerGroup | None = None


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    #: Hosts with the same pool can take each other's servers: same zone and store.
    pool: str
    #: What placement lets servers use in all. For a parked host, the last known.
    capacity: Resources
    servers: Sequence[Server] = ()
    status: HostStatus = dataclasses.field(default_factory=HostStatus)
    stage: ParkingStage = ParkingStage.ON
    #: When the stage began. For a host that is on: when it last woke, or 0.
    since: float = 0.0
    #: False if it is on but has failed, drains, is in an operator's maintenance or is
    #: disabled. For a parked host, False means that it must not be woken.
    usable: bool = True
    #: It can shut itself down, a trusted device can switch it on, and it is not paused.
    can_park: bool = True
    #: An operator has named it as a spare.
    spare: bool = False
    hot: bool = False
    rack: str = ""
    #: What it draws when idle, if that is known.
    idle_watts: float | None = None
    #: When it was shut down, within CYCLE_WINDOW at least.
    cycles: Sequence[float] = ()
    #: When it last failed to wake, unless it has woken since.
    wake_failed: float | None = None
    #: When its emptying was last called off.
    called_off: float | None = None

    @functools.cached_property
    def used(self) -> Resources:
        return total(each.resources for each in self.servers)


class Shortage(NamedTuple):
    """A request that has lately found no room, or a server that waits for room."""

    resources: Resources
    rank: Rank
    #: The pools that could take it. None stands for all.
    pools: Collection[str] | None = None
    #: It is a shelved victim.
    victim: bool = False
    #: When it was refused. None for a server that still waits.
    at: float | None = None
