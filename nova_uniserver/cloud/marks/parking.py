"""The marks of parking. aggregate.py stores them, each under its host's name.

The recovery service, the commands and the schedulers each set a kind of their own.
"""

import dataclasses

from nova_uniserver.policy.power.stage import ParkingStage

#: Owns the maintenance of a host that is parked, in the place of a roll.
OWNER = "parking"
# The most power cycles whose time a mark keeps. More would not fit into it.
_MOST_CYCLES, _DAY = 7, 86400


@dataclasses.dataclass(frozen=True)
class Parking:
    """How the parking of one host stands. It is written before each step."""

    stage: ParkingStage = ParkingStage.ON
    #: When the stage began.
    since: float = 0.0
    #: When it was last told to shut down, the oldest first.
    cycles: tuple[int, ...] = ()
    #: How many more there were before those, within a day of the oldest.
    earlier: int = 0
    #: When it last failed to wake, unless it has woken since.
    wake_failed: float | None = None
    #: When it last returned to service without having been off.
    called_off: float | None = None
    #: The stage has taken too long, and that has been reported.
    overdue: bool = False

    @property
    def all_cycles(self) -> tuple[int, ...]:
        """Its cycles, with the earlier ones at the time of the oldest."""
        return self.cycles[:1] * min(self.earlier, _DAY) + self.cycles

    def with_cycle(self) -> "Parking":
        """Return the mark with a cycle at the start of its stage."""
        times = [
            *(t for t in self.all_cycles if self.since - t < _DAY),
            int(self.since),
        ]
        kept = tuple(times[-_MOST_CYCLES:])
        return dataclasses.replace(self, cycles=kept, earlier=len(times) - len(kept))

    @property
    def label(self) -> str:
        """Its stage as the commands show it."""
        if not self.overdue:
            return self.stage.value
        return "not woken" if self.stage.off else "not shut down"


@dataclasses.dataclass(frozen=True)
class ParkingOrder:
    """What an operator wants of one host."""

    time: float
    #: It is parked whenever the others have room for the load, and is woken last.
    spare: bool = False
    #: It is woken, and is not parked before this time.
    awake_until: float = 0.0


@dataclasses.dataclass(frozen=True)
class Wanted:
    """A scheduler has refused a request that this parked host would have taken."""

    time: float
    priority: int
    #: The request was the restore of a victim.
    victim: bool = False
