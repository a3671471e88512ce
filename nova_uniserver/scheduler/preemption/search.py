"""Finds the best plan from what placement holds now, other evictions included."""

import dataclasses
import itertools
import math
import time
from collections.abc import Collection, Mapping, Sequence

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import HoldNote, holds
from nova_uniserver.policy.scheduling import eviction_plan, peers, preemption
from nova_uniserver.policy.scheduling.eviction_plan import NoPlan, Plan, Resources
from nova_uniserver.policy.scheduling.victims import Resident
from nova_uniserver.scheduler.moves import anti_affinity
from nova_uniserver.scheduler.preemption import bounds as prospects
from nova_uniserver.scheduler.preemption.candidates import Candidate, Candidates, Misfit
from nova_uniserver.scheduler.preemption.newcomer import Declined


@dataclasses.dataclass(frozen=True)
class Choice:
    plan: Plan
    #: By provider.
    hosts: Mapping[str, Candidate]

    @property
    def victims(self) -> list[Resident]:
        return [
            self.hosts[share.host].victims[victim.id]
            for share in self.plan.shares
            for victim in share.victims
        ]


@dataclasses.dataclass(frozen=True)
class EvictionsSoFar:
    """What earlier evictions mean for a search."""

    #: The servers that are left alone.
    spared: frozenset[str]
    #: The hosts that come last.
    avoided: Collection[str]
    #: By server.
    last_evicted: Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Wait:
    """Another request's eviction may leave room. These are the parts of its hold."""

    consumers: Collection[str]
    until: float


@dataclasses.dataclass(frozen=True)
class _Usage:
    """One host in placement."""

    candidate: Candidate
    inventories: Mapping[str, eviction_plan.Inventory]
    consumers: Mapping[str, Resources]
    #: Of the consumers that are parts of an eviction's hold.
    notes: Mapping[str, HoldNote]


class Search:
    def __init__(
        self,
        candidates: Candidates,
        past: EvictionsSoFar,
        own: Collection[str] = (),
        held: Collection[str] = (),
    ) -> None:
        """The own hold, on the providers that are held, counts as absent."""
        self._candidates, self._past = candidates, past
        self._own, self._held = set(own), held
        self._newcomer = candidates.newcomer
        self._placement = candidates.tools.placement
        self._slots: dict[str, float] = {}
        self._found: dict[str, Candidate] = {}
        self._books: dict[str, _Usage] = {}

    def run(self) -> Choice | Wait:
        """Return the best plan, or raise Declined.

        A peer of the newcomer is evicted only in place of another project's server.
        """
        newcomer, spared = self._newcomer, self._past.spared
        named = newcomer.peers.all
        if newcomer.company:
            return self._best(spared | named)
        best = self._best(spared)
        if isinstance(best, Wait) or named.isdisjoint(v.id for v in best.victims):
            return best
        search = Search(self._candidates, self._past, self._own, self._held)
        other = search._best(spared | named)
        project = newcomer.spec.project_id
        if isinstance(other, Wait) or peers.spared(project, other.victims):
            return other
        return best

    def _best(self, spared: Collection[str]) -> Choice | Wait:
        def tier(candidate: Candidate) -> tuple[bool, int]:
            return candidate.state.host in self._past.avoided, candidate.tier

        found = sorted(self._candidates.find(spared), key=tier)
        self._found = {each.state.uuid: each for each in found}
        self._prospects = prospects.HostBounds(
            self._placement,
            self._newcomer.request,
            self._found.keys(),
            self._held,
            self._candidates.tools.nova.sums_up,
        )
        result: Choice | Wait | NoPlan = NoPlan("no host passes Nova's checks")
        for _, hosts in itertools.groupby(found, tier):
            result = self._within(list(hosts))
            if not isinstance(result, NoPlan):
                return result
        assert isinstance(result, NoPlan)
        raise Declined(result.reason)

    def still_allows(self, choice: Choice) -> bool:
        """Whether a plan from an earlier search passes, now that this one has run."""
        for share in choice.plan.shares:
            if share.host not in self._found:
                return False
            host = self._host(self._read(self._found[share.host]), undone=self._own)
            if share.servers > host.slots or any(
                victim not in host.victims for victim in share.victims
            ):
                return False
        return True

    def _within(self, hosts: Sequence[Candidate]) -> Choice | Wait | NoPlan:
        bounds = {each.state.uuid: self._prospects.bound(each) for each in hosts}
        # Few of the equal hosts are read, so they must take turns too.
        hosts = sorted(hosts, key=lambda h: (bounds[h.state.uuid], self._last_turn(h)))
        count = max(
            prospects.FIRST_BATCH, list(bounds.values()).count(prospects.UNKNOWN)
        )
        while True:
            books = [self._read(each) for each in hosts[:count]]
            plan = self._verified(books)
            harm = plan.harm if isinstance(plan, Plan) else prospects.HOPELESS
            if count >= len(hosts) or harm <= bounds[hosts[count].state.uuid]:
                break
            count *= 2
        if wait := self._worth_waiting(books, plan):
            return wait
        if isinstance(plan, NoPlan):
            return plan
        return Choice(plan, self._found)

    def _last_turn(self, host: Candidate) -> float:
        """Return when any of the host's possible victims was last evicted."""
        times = self._past.last_evicted
        return max((times[s] for s in host.victims.keys() & times.keys()), default=0)

    def _verified(self, books: Sequence[_Usage]) -> Plan | NoPlan:
        while True:
            hosts = [self._host(each, undone=self._own) for each in books]
            plan = eviction_plan.plan(hosts, self._newcomer.request)
            if isinstance(plan, NoPlan):
                return plan
            try:
                self._candidates.rehearse(plan)
            except Misfit as misfit:
                self._slots[misfit.provider] = misfit.slots
            else:
                return plan

    def _worth_waiting(
        self, books: Sequence[_Usage], plan: Plan | NoPlan
    ) -> Wait | None:
        ends = {
            consumer: note.expires
            if isinstance(plan, NoPlan)
            else min(note.expires, note.taken + preemption.HOPE)
            for each in books
            for consumer, note in each.notes.items()
            if consumer not in self._own
        }
        ends = {consumer: end for consumer, end in ends.items() if end > time.time()}
        if not ends:
            return None
        futures = [[self._host(each, self._own, finished=ends) for each in books]]
        if isinstance(plan, NoPlan):
            # A hold whose victims have not been touched yet may still be given up.
            futures.append([self._host(each, {*self._own, *ends}) for each in books])
        for hosts in futures:
            hoped = eviction_plan.plan(hosts, self._newcomer.request)
            if isinstance(hoped, Plan) and (
                isinstance(plan, NoPlan) or hoped.harm < plan.harm
            ):
                return Wait(list(ends), min(ends.values()))
        return None

    def _read(self, candidate: Candidate) -> _Usage:
        provider = candidate.state.uuid
        while provider not in self._books:
            consumers = self._placement.consumers(provider)
            notes = {each: holds.read(self._placement, each) for each in consumers}
            # A hold that has ended meanwhile may have left room.
            if all(notes[each] for each in consumers if marks.looks_ours(each)) or (
                self._placement.consumers(provider) == consumers
            ):
                self._books[provider] = _Usage(
                    candidate,
                    self._placement.inventories(provider),
                    consumers,
                    {
                        consumer: note
                        for consumer, note in notes.items()
                        if note and consumer != marks.hold_consumer(note.newcomer)
                    },
                )
        return self._books[provider]

    def _host(
        self, books: _Usage, undone: Collection[str], finished: Collection[str] = ()
    ) -> eviction_plan.CandidateHost:
        """As it would be with some holds given up, and others handed over."""
        consumers, newcomers, spares = dict(books.consumers), [], []
        for consumer, note in books.notes.items():
            if consumer in undone:
                resources = consumers.pop(consumer)
                if note.victim:
                    consumers[note.victim] = resources
            else:
                newcomers.append(note.newcomer)
                spares += [note.spare] if consumer in finished else []
        candidate, newcomer = books.candidate, self._newcomer
        provider, required = candidate.state.uuid, candidate.peers.required

        def victim(each: Resident) -> eviction_plan.Victim:
            return eviction_plan.Victim(
                each.id,
                each.rank.priority,
                consumers[each.id],
                self._past.last_evicted.get(each.id, 0),
                each.id in required,
            )

        staying = [*(consumers.keys() - required), *newcomers]
        host = eviction_plan.CandidateHost(
            provider,
            books.inventories,
            eviction_plan.excess(eviction_plan.total(consumers.values()), *spares),
            [
                victim(each)
                for each in candidate.victims.values()
                if each.id in consumers
            ],
            min(
                self._slots.get(provider, math.inf),
                anti_affinity.slots(newcomer.spec, staying),
            ),
        )
        anchor = candidate.peers.anchor
        # A rescue must not fail for the sake of a server of lower priority.
        if not (anchor and anchor.id in consumers) or newcomer.account.cause.rescue:
            return host
        project = newcomer.spec.project_id
        own = {
            each.id for each in candidate.victims.values() if each.project == project
        }
        return peers.beside_anchor(host, victim(anchor), own, newcomer.request)
