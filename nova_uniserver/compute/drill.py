"""A state that a host rehearses for a time. Nothing of it is remembered."""

import dataclasses
import time

from nova_uniserver.policy.lifecycle import State

_ORDER = list(State)


@dataclasses.dataclass(frozen=True)
class Drill:
    state: State
    began: float
    ends: float

    def covers(self, real: State) -> bool:
        """A drill never hides real trouble."""
        return time.time() < self.ends and _ORDER.index(self.state) > _ORDER.index(real)
