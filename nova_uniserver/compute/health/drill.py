"""A state that a host rehearses for a time. Nothing of it is remembered."""

import dataclasses
import time

from nova_uniserver.policy.lifecycle import State


@dataclasses.dataclass(frozen=True)
class ActiveDrill:
    state: State
    began: float
    ends: float

    def covers(self, real: State) -> bool:
        """Real trouble ends it, so that it cannot pass for the drill."""
        return real is State.RELIABLE and time.time() < self.ends
