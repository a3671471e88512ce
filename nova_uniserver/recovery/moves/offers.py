"""What evacuations, drains and restores each hand to the planner in a round."""

import dataclasses
import math
from collections.abc import Callable

from nova_uniserver.cloud.server import Server
from nova_uniserver.policy.recovery.moves import Move


@dataclasses.dataclass(frozen=True)
class Request:
    move: Move
    server: Server
    #: Requests the move from Nova, after a last check.
    start: Callable[[], None] = lambda: None
    #: The hosts that the scheduler has refused it although they show room.
    turned_down: frozenset[str] = frozenset()


@dataclasses.dataclass
class Offer:
    #: The seconds after which this kind of move wants its next round.
    pause: float = math.inf
    ready: list[Request] = dataclasses.field(default_factory=list)
    under_way: list[Request] = dataclasses.field(default_factory=list)
    #: The servers that need room, whether or not their next try is due.
    waiting: list[Request] = dataclasses.field(default_factory=list)
    #: Another host is about to be fenced, and its servers belong in the same order.
    incomplete: bool = False
