"""The hosts and servers of a simulated cloud."""

import dataclasses

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.recovery.drain import Tries
from nova_uniserver.policy.recovery.restore import ServerAction
from nova_uniserver.simulation.experiment.draws import CORES, SIZES


@dataclasses.dataclass(eq=False, slots=True)
class SimulatedServer:
    id: str
    rank: Rank
    host: "SimulatedHost | None" = None
    journey: "Journey | None" = None
    #: When it stopped running, if its owner still wants it.
    down_since: float | None = None
    ended: bool = False
    rejected: bool = False
    kills: int = 0
    #: Newest first.
    evictions: tuple[ServerAction, ...] = ()

    @property
    def size(self) -> int:
        return SIZES[self.rank.priority]


@dataclasses.dataclass(eq=False, slots=True)
class Journey:
    """A migration or an evacuation, which holds room at both ends."""

    destination: "SimulatedHost"
    started: float


@dataclasses.dataclass(eq=False, slots=True)
class SimulatedHost:
    number: int
    margins: Margins
    #: For a dead host, the last that it published.
    state: State = State.RELIABLE
    up: bool = True
    #: It is being parked, or is parked, and gets no servers.
    closed: bool = False
    quarantined: bool = False
    retreated: bool = False
    free: int = CORES
    servers: dict[str, SimulatedServer] = dataclasses.field(default_factory=dict)
    incoming: dict[str, SimulatedServer] = dataclasses.field(default_factory=dict)
    #: The failed migrations of its drain, by server.
    tries: dict[str, Tries] = dataclasses.field(default_factory=dict)
