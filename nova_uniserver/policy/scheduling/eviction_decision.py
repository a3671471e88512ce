"""Decides whether servers are evicted for a request that found no room, and which.

decide() is the whole decision. It plans on a copy of the hosts, and changes nothing:

1. May this request evict now? See why_not(), and the rules in preemption.py.
2. Which plan is best? See best_plan(). victims.py says who may be a victim, and
   eviction_plan.py finds the cheapest victims among those.
3. Does that plan keep within the hourly cap? See budget.py.

The scheduler then holds the room, calls confirm(), and only then evicts. If a plan
fails, it decides anew until preemption.give_up() says to stop.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from nova_uniserver.policy.power.meters import Heat
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import (
    budget,
    eviction_plan,
    placement,
    preemption,
    victims,
)
from nova_uniserver.policy.scheduling.eviction_plan import NoPlan, Plan, Resources
from nova_uniserver.policy.scheduling.placement import HostStatus, Purpose
from nova_uniserver.policy.scheduling.victims import Peers, PeerVerdict, Resident

#: Hosts whose usage is read at first. Each costs the scheduler two calls, so more are
#: read only while one of them might offer a better plan.
FIRST_BATCH = 4
# Seconds for which a request that could evict by itself waits for the room that
# another eviction will leave over.
_WAIT_FOR_SPARE_ROOM = 60.0
_FLEET_PAUSED = Reason("fleet_paused", "the fleet is paused")


class Newcomer(NamedTuple):
    """A request that found no room."""

    rank: Rank
    purpose: Purpose
    request: eviction_plan.Demand
    project: str = ""
    peers: Peers = Peers()
    needs: preemption.SpecialNeeds = preemption.SpecialNeeds()
    #: It belongs to an affinity group that we move as a whole.
    with_group: bool = False
    #: Only for our restore of a victim: the servers that have started since it left.
    later_arrivals: frozenset[str] | None = None
    #: When and on which host room was made for it that it then failed to reach.
    unused_room: Sequence[tuple[float, str]] = ()

    @property
    def account(self) -> budget.Account:
        if self.later_arrivals is not None:
            return budget.Account(budget.EvictionCause.RESTORE)
        return budget.account(self.purpose, self.project)

    def tier(self, host: HostStatus, rule: placement.PlacementSettings) -> int | None:
        """Return 0 for a host that suits, 1 for a last resort, and None for neither."""
        if not placement.admits(host, self.rank, self.purpose, False, rule):
            return None
        return 0 if placement.suits(host, self.rank, rule) else 1


class PastEvictions(NamedTuple):
    #: In the last hour.
    used: Mapping[budget.Account, int] = {}
    #: By server, however long ago that was.
    last_evicted: Mapping[str, float] = {}
    #: They are left alone, since they did not go when evicted in the last hour.
    spared: frozenset[str] = frozenset()


class Candidate(NamedTuple):
    """A host that could take the newcomer once its victims are gone."""

    #: Its provider.
    id: str
    name: str
    tier: int
    #: The servers that may be evicted, by id.
    victims: Mapping[str, Resident]
    peers: PeerVerdict


class HoldPart(NamedTuple):
    """One consumer of an eviction's hold. The fields are those of its mark."""

    taken: float
    expires: float
    newcomer: str
    victim: str | None
    spare: Resources


class HostUsage(NamedTuple):
    """One host in placement."""

    inventories: Mapping[str, eviction_plan.Inventory]
    consumers: Mapping[str, Resources]
    holds: Mapping[str, HoldPart] = {}


class Situation(NamedTuple):
    """All that the decision rests on, apart from the hosts."""

    newcomer: Newcomer
    rule: placement.PlacementSettings
    settings: preemption.PreemptionSettings
    now: float = 0.0
    #: When the caller must have its answer, and the seconds that one plan may take.
    deadline: float = math.inf
    plan_time: float = 0.0
    past: PastEvictions = PastEvictions()
    fleet_paused: bool = False
    paused_hosts: Collection[str] = ()
    #: None if the hosts cannot be counted.
    fleet_in_trouble: bool | None = False
    #: Why a hold would not be safe in this release of Nova.
    unsafe_holds: Reason | None = None

    def candidate(
        self, id: str, name: str, tier: int, residents: Sequence[Resident]
    ) -> Candidate:
        """Return a host with those of its servers that may be evicted."""
        newcomer, among = self.newcomer, self.newcomer.later_arrivals
        eligible = {
            each.id: each
            for each in (() if name in self.paused_hosts else residents)
            if victims.evictable(each, newcomer.rank, self.settings)
            and each.id not in self.past.spared
            and (among is None or each.id in among)
        }
        verdict = newcomer.peers.judge((each.id for each in residents), eligible)
        if verdict.kept:
            del eligible[verdict.kept.id]
        return Candidate(id, name, tier, eligible, verdict)


class HostView(Protocol):
    """The hosts, as questions: the scheduler cannot read all of a large cloud."""

    def candidates(self, situation: Situation) -> list[Candidate]:
        """Return the candidates, in the order of Nova's weighers."""

    def usage(self, host: str) -> HostUsage: ...

    def bound(self, host: Candidate) -> eviction_plan.Disruption:
        """Return a disruption that no plan with this host stays below."""
        return eviction_plan.UNKNOWN

    def rejection(self, plan: Plan) -> tuple[str, int] | None:
        """Return a host on which Nova's filters pass too few servers, and how many."""
        return None

    def only_project(self, project: str) -> bool:
        """Return whether no other project has servers."""
        return False


class HostSnapshot(NamedTuple):
    name: str
    status: HostStatus
    usage: HostUsage
    residents: Sequence[Resident] = ()
    quarantined: bool = False
    heat: Heat = Heat.NONE


class KnownHosts(HostView):
    """Hosts that have been read in full, in the order of Nova's weighers."""

    def __init__(self, hosts: Iterable[HostSnapshot]) -> None:
        self._hosts = {each.name: each for each in hosts}

    def candidates(self, situation: Situation) -> list[Candidate]:
        return [
            situation.candidate(name, name, tier, h.residents)
            for name, h in self._hosts.items()
            if (tier := situation.newcomer.tier(h.status, situation.rule)) is not None
        ]

    def usage(self, host: str) -> HostUsage:
        return self._hosts[host].usage


class Evict(NamedTuple):
    plan: Plan
    action: preemption.EvictionAction
    #: By provider.
    hosts: Mapping[str, Candidate]

    @property
    def victims(self) -> list[tuple[Candidate, Resident]]:
        return [
            (self.hosts[part.host], self.hosts[part.host].victims[victim.id])
            for part in self.plan.parts
            for victim in part.victims
        ]


class Wait(NamedTuple):
    """Another request's eviction may leave room. These are the parts of its hold."""

    consumers: Collection[str]
    until: float
    #: The hosts whose victims must stop waiting after their notices.
    hurried: Sequence[str] = ()


Decision = Evict | Wait | NoPlan


def decide(situation: Situation, hosts: HostView) -> Decision:
    """Return whom to evict, for which other eviction to wait, or why nobody goes."""
    if reason := why_not(situation):
        return NoPlan(reason)
    best = best_plan(situation, hosts)
    if isinstance(best, Evict) and (wanted := len(best.plan.victims)):
        cap, account = situation.settings.per_hour, situation.newcomer.account
        if not cap.allows(account, situation.past.used, wanted, hosts.only_project):
            return NoPlan(cap.refusal(account, situation.past.used, wanted))
    return best


def why_not(situation: Situation) -> Reason | None:
    """Return why the request may evict nobody now, whatever the hosts are like."""
    newcomer, settings = situation.newcomer, situation.settings
    if not (
        preemption.may_preempt(newcomer.rank, newcomer.purpose, settings)
        if newcomer.later_arrivals is None
        else preemption.may_reclaim(newcomer.rank, settings)
    ):
        return Reason("may_not_evict", "its priority or its purpose may not evict")
    unused = [when for when, _ in newcomer.unused_room]
    if situation.now < preemption.not_before(unused, settings):
        text = "it failed to reach the room that was last made for it"
        return Reason("room_unused", text)
    if reason := newcomer.needs.obstacle or situation.unsafe_holds:
        return reason
    if reason := out_of_time(situation):
        return reason
    if newcomer.purpose is Purpose.DRAIN and situation.fleet_in_trouble is not False:
        text = "the trouble looks fleet-wide, or cannot be counted"
        return Reason("fleet_trouble", text)
    return _FLEET_PAUSED if situation.fleet_paused else None


def out_of_time(situation: Situation, notice: float = 0) -> Reason | None:
    """Return a reason if the caller would not wait for a notice and an eviction."""
    # The last plan has a little less time, since planning takes some too.
    if situation.now + notice + situation.plan_time / 2 > situation.deadline:
        return Reason("out_of_time", "the caller would not wait for another eviction")
    return None


def best_plan(situation: Situation, hosts: HostView) -> Decision:
    """Return the best plan, without regard to the cap.

    Hosts that suit the newcomer come before last resorts, and a host on which it has
    left room unused comes last. Within a tier, the order of eviction_plan.py decides.
    """
    return _Search(situation, hosts).run()


def confirm(
    situation: Situation, hosts: HostView, chosen: Evict, hold: Collection[str]
) -> bool | NoPlan:
    """Return whether a plan is still the best, now that these consumers hold its room.

    Of two workers that plan at once, at least the later sees the other's hold here.
    """
    if situation.fleet_paused:
        return NoPlan(_FLEET_PAUSED)
    search = _Search(situation, hosts, hold)
    again = search.run()
    if isinstance(again, NoPlan):
        return again
    better = isinstance(again, Wait) or again.plan.disruption < chosen.plan.disruption
    return not better and search.allows(chosen.plan)


def paused(situation: Situation, chosen: Evict) -> Reason | None:
    """Return the pause that stops a plan, if there is one."""
    if situation.fleet_paused:
        return _FLEET_PAUSED
    if any(host.name in situation.paused_hosts for host, _ in chosen.victims):
        return Reason("host_paused", "the host of its victims is paused")
    return None


class _Search:
    """One search over the hosts, in which the request's own hold counts as absent."""

    def __init__(
        self, situation: Situation, hosts: HostView, own: Collection[str] = ()
    ) -> None:
        self._situation, self._hosts, self._own = situation, hosts, own
        self._newcomer, self._past = situation.newcomer, situation.past
        self._found: dict[str, Candidate] = {}
        self._usages: dict[str, HostUsage] = {}
        #: By host, how many of the request's servers Nova's filters pass at most.
        self._slots: dict[str, float] = {}

    def run(self) -> Decision:
        """Return the best plan. A peer is evicted only to spare another project."""
        newcomer, peers = self._newcomer, self._newcomer.peers.all
        if newcomer.with_group:
            return self._best(peers)
        best = self._best(frozenset())
        if not (isinstance(best, Evict) and peers & {v.id for _, v in best.victims}):
            return best
        other = _Search(self._situation, self._hosts, self._own)._best(peers)
        instead = other.victims if isinstance(other, Evict) else []
        return other if all(v.project == newcomer.project for _, v in instead) else best

    def allows(self, plan: Plan) -> bool:
        """Return whether an earlier plan is possible on the hosts that run() found."""
        for part in plan.parts:
            if part.host not in self._found:
                return False
            host = self._copy(self._found[part.host], self._own)
            unchanged = all(each in host.victims for each in part.victims)
            if part.servers > host.slots or not unchanged:
                return False
        return True

    def _best(self, spared: frozenset[str]) -> Decision:
        """Return the best plan in the first tier of hosts that has any."""
        avoided = {host for _, host in self._newcomer.unused_room}

        def tier(host: Candidate) -> tuple[bool, int]:
            return host.name in avoided, host.tier

        past = self._past._replace(spared=self._past.spared | spared)
        found = self._hosts.candidates(self._situation._replace(past=past))
        self._found = {each.id: each for each in found}
        result: Decision = NoPlan(Reason("no_host", "no host passes Nova's checks"))
        for _, hosts in itertools.groupby(sorted(found, key=tier), tier):
            if not isinstance(result := self._best_among(list(hosts)), NoPlan):
                break
        return result

    def _best_among(self, hosts: list[Candidate]) -> Decision:
        """Plan on the hosts with the lowest bounds, until no other could do better."""
        bounds = {each.id: self._hosts.bound(each) for each in hosts}
        # Few of the equal hosts are read, so they must take turns too.
        hosts.sort(key=lambda each: (bounds[each.id], self._last_eviction(each)))
        count = max(FIRST_BATCH, list(bounds.values()).count(eviction_plan.UNKNOWN))
        while True:
            plan = self._passing_filters(hosts[:count])
            if count >= len(hosts) or plan.disruption <= bounds[hosts[count].id]:
                break
            count *= 2
        if wait := self._wait_for(hosts[:count], plan):
            return wait
        if isinstance(plan, NoPlan):
            return plan
        action = preemption.action(self._newcomer.purpose, self._situation.settings)
        return Evict(plan, action, self._found)

    def _last_eviction(self, host: Candidate) -> float:
        """Return when any of the host's possible victims was last evicted."""
        times = self._past.last_evicted
        return max((times[s] for s in host.victims.keys() & times.keys()), default=0)

    def _passing_filters(self, hosts: Sequence[Candidate]) -> Plan | NoPlan:
        """Return the best plan that Nova's filters accept."""
        while True:
            plan = self._plan(hosts, self._own)
            if isinstance(plan, NoPlan) or not (found := self._hosts.rejection(plan)):
                return plan
            host, slots = found
            self._slots[host] = slots

    def _wait_for(self, hosts: list[Candidate], plan: Plan | NoPlan) -> Wait | None:
        """Return the other evictions whose end would allow a better plan."""
        most = math.inf if isinstance(plan, NoPlan) else _WAIT_FOR_SPARE_ROOM
        # An evacuee never waits for a notice. With a plan it ignores such a hold.
        noticed = self._holds_with_notice(hosts)
        ignored = {*self._own, *(() if isinstance(plan, NoPlan) else noticed)}
        ends = {
            consumer: end
            for each in hosts
            for consumer, part in self._usage(each).holds.items()
            if consumer not in ignored
            and (end := min(part.expires, part.taken + most)) > self._situation.now
        }
        if not ends:
            return None
        later = self._plan(hosts, self._own, finished=ends)
        if isinstance(plan, NoPlan) and isinstance(later, NoPlan):
            # A hold whose victims have not been touched yet may still be given up.
            later = self._plan(hosts, {*self._own, *ends})
        if isinstance(later, NoPlan) or later.disruption >= plan.disruption:
            return None
        needed = {part.host for part in later.parts}
        hurried = needed & {noticed[each] for each in ends.keys() & noticed.keys()}
        return Wait(list(ends), min(ends.values()), sorted(hurried))

    def _holds_with_notice(self, hosts: list[Candidate]) -> dict[str, str]:
        """Return, for an evacuee, the host of each hold that includes a notice."""
        if self._newcomer.purpose is not Purpose.EVACUATION:
            return {}
        usual = preemption.hold_time(self._situation.plan_time) + 1
        return {
            consumer: each.id
            for each in hosts
            for consumer, part in self._usage(each).holds.items()
            if part.expires - part.taken > usual
        }

    def _usage(self, host: Candidate) -> HostUsage:
        if host.id not in self._usages:
            self._usages[host.id] = self._hosts.usage(host.id)
        return self._usages[host.id]

    def _plan(
        self,
        hosts: Iterable[Candidate],
        undone: Collection[str],
        finished: Collection[str] = (),
    ) -> Plan | NoPlan:
        copies = [self._copy(each, undone, finished) for each in hosts]
        return eviction_plan.plan(copies, self._newcomer.request)

    def _copy(
        self, host: Candidate, undone: Collection[str], finished: Collection[str] = ()
    ) -> eviction_plan.CandidateHost:
        """Return the host as it would be with some holds undone, and some finished."""
        usage, newcomer = self._usage(host), self._newcomer
        required, kept = host.peers.required, host.peers.kept
        consumers, arriving, spares = dict(usage.consumers), [], []
        for consumer, part in usage.holds.items():
            if consumer in undone:
                resources = consumers.pop(consumer)
                if part.victim:
                    consumers[part.victim] = resources
            else:
                arriving.append(part.newcomer)
                spares += [part.spare] if consumer in finished else []

        def victim(each: Resident) -> eviction_plan.Evictable:
            last, must_go = self._past.last_evicted.get(each.id, 0), each.id in required
            return eviction_plan.Evictable(
                each.id, each.rank.priority, consumers[each.id], last, must_go
            )

        slots = newcomer.peers.slots([*(consumers.keys() - required), *arriving])
        copy = eviction_plan.CandidateHost(
            host.id,
            usage.inventories,
            eviction_plan.excess(eviction_plan.total(consumers.values()), *spares),
            [victim(each) for each in host.victims.values() if each.id in consumers],
            min(self._slots.get(host.id, math.inf), slots),
        )
        # A rescue must not fail for the sake of a server of lower priority.
        if not (kept and kept.id in consumers) or newcomer.account.cause.rescue:
            return copy
        own = {v.id for v in host.victims.values() if v.project == newcomer.project}
        return victims.beside_kept_peer(copy, victim(kept), own, newcomer.request)
