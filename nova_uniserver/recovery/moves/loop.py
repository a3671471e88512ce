"""The loop that starts every evacuation, drain and restore in the cloud."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from nova_uniserver import clock
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.exception import Deposed
from nova_uniserver.policy.recovery import moves
from nova_uniserver.policy.recovery.moves import Move, MoveLimits, Urgency
from nova_uniserver.recovery import WHO, notices
from nova_uniserver.recovery.moves.drains import Drains
from nova_uniserver.recovery.moves.fenced_hosts import FencedHosts
from nova_uniserver.recovery.moves.offers import Offer, Request
from nova_uniserver.recovery.moves.restores import Restores
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.status.groups import AffinityGroups
from nova_uniserver.status.room import Room

# Seconds between two rounds while a move awaits its turn.
_QUEUED = 0.5


@dataclasses.dataclass
class MoveLoop:
    placement: PlacementApi
    groups: AffinityGroups
    fenced_hosts: FencedHosts
    drains: Drains
    restores: Restores
    limits: MoveLimits
    retry_interval: float

    def __post_init__(self) -> None:
        self._ready_since: dict[str, float] = {}
        #: One kind of move that fails does not stop the others.
        self._outages = {
            "evacuate": Outage(WHO, "evacuate", reason="evacuations"),
            "restore": Outage(WHO, "restore evicted servers", reason="restores"),
        }

    def failing(self) -> dict[str, bool]:
        """Return for each kind of move whether it fails, although the loop goes on."""
        return {job: outage.ongoing for job, outage in self._outages.items()}

    def run(self) -> float | None:
        """Observe, plan and act once. Return the seconds to the next round, if any."""
        drains, closed = self.drains.offer(), self.drains.in_maintenance
        restores = self._observe(
            "restore", lambda now: self.restores.observe(drains.waiting, now, closed)
        )
        competing = self._at_turn([*drains.ready, *restores.ready], drains.under_way)
        evacuations = self._observe(
            "evacuate",
            lambda now: self.fenced_hosts.observe(now, at_once=bool(competing)),
        )
        offers = (evacuations, drains, restores)
        ready = {each.move.server: each for offer in offers for each in offer.ready}
        under_way = [each for offer in offers for each in offer.under_way]
        now = clock.monotonic()
        self._ready_since = {each: self._ready_since.get(each, now) for each in ready}
        if ready and not evacuations.incomplete:
            under_way = self._with_held_room(under_way, evacuations.ready)
            for server in self._plan(list(ready.values()), under_way, evacuations, now):
                ready[server].start()
        pause = min(_QUEUED if ready else math.inf, *(each.pause for each in offers))
        return pause if pause < math.inf else None

    def _with_held_room(
        self, under_way: list[Request], evacuees: Sequence[Request]
    ) -> list[Request]:
        """Count a move as placed while its victims wait, so that no evacuee waits."""
        lowest = min((each.move.priority for each in evacuees), default=math.inf)
        if not any(
            move.placing and move.priority > lowest
            for move in (each.move for each in under_way)
            if move.urgency is not Urgency.EVACUATION
        ):
            return under_way
        held = notices.waiting_newcomers(self.drains.compute, self.placement)
        return [
            dataclasses.replace(e, move=dataclasses.replace(e.move, placing=False))
            if e.move.server in held
            else e
            for e in under_way
        ]

    def _at_turn(
        self, ready: Sequence[Request], under_way: Sequence[Request]
    ) -> list[Request]:
        """Return the ready moves that their source's limit does not hold back."""
        allowed = moves.within_source_limits(
            (each.move for each in ready),
            (each.move for each in under_way),
            self.limits,
        )
        servers = {move.server for move in allowed}
        return [each for each in ready if each.move.server in servers]

    def _observe(self, job: str, observe: Callable[[float], Offer]) -> Offer:
        try:
            offer = observe(clock.now())
        except Deposed:
            raise
        except Exception as error:
            self._outages[job].failed(error)
            return Offer(self.retry_interval)
        self._outages[job].worked()
        return offer

    def _plan(
        self,
        ready: Sequence[Request],
        under_way: Sequence[Request],
        evacuations: Offer,
        now: float,
    ) -> Iterator[str]:
        """Yield the servers whose turn it is, each as soon as that is certain.

        Reading how tight room is takes the longer, the more hosts there are.
        """
        candidates = [
            dataclasses.replace(e.move, waited=now - self._ready_since[e.move.server])
            for e in ready
        ]
        running = [each.move for each in under_way]
        rivals = self._at_turn(ready, under_way)
        rivals += [each for each in under_way if each.move.placing]
        priorities = {
            e.move.server: e.move.priority for e in (*evacuations.waiting, *rivals)
        }
        chosen = moves.plan(candidates, running, self.limits, tight=False)
        started: list[Move] = []
        # Among equals it makes no difference whether room is tight.
        if len({each.move.priority for each in rivals}) > 1:
            if_tight = moves.plan(candidates, running, self.limits, tight=True)
            for move, other in zip(chosen, if_tight, strict=False):
                certain = move is other and move.urgency is Urgency.EVACUATION
                if not (certain and self.groups.is_in_none(move.server)):
                    break
                started.append(move)
                yield move.server
            if started != chosen and self._is_tight(rivals):
                groups = self.groups.by_member(priorities)
                candidates = moves.with_group_priority(candidates, priorities, groups)
                running = moves.with_group_priority(running, priorities, groups)
                chosen = moves.plan(candidates, running, self.limits, tight=True)
        yield from (move.server for move in chosen if move not in started)

    def _is_tight(self, rivals: Sequence[Request]) -> bool:
        closed = [*self.fenced_hosts.down_hosts(), *self.drains.in_maintenance]
        room = Room(self.placement, closed)
        return not room.hosts(*(each.server for each in rivals))
