"""What the recovery service would do if a host died now. It only reads."""

import dataclasses
import functools
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from http import HTTPStatus
from typing import Any, NamedTuple

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud.api import suppress_refusal
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import evacuation, what_if
from nova_uniserver.policy.recovery.evacuation import EvacuationNeed
from nova_uniserver.policy.recovery.what_if import (
    Destination,
    MovingServer,
    Outcome,
    ServerGroup,
)
from nova_uniserver.policy.scheduling import eviction_decision as decision
from nova_uniserver.policy.scheduling import eviction_plan, placement, stores
from nova_uniserver.policy.scheduling.budget import Account
from nova_uniserver.policy.scheduling.eviction_decision import HostSnapshot, HostUsage
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.policy.scheduling.preemption import SpecialNeeds, may_preempt
from nova_uniserver.policy.scheduling.stores import Match
from nova_uniserver.status import evictions
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.zone_ties import PINNED_ZONE

#: The calls that a command makes at once.
READERS = 8
#: With more destinations than this, a plan is first made on the hosts that suit best.
LARGE_FLEET = 50
# That shortlist has so many spare hosts for each server.
_SPARE_HOSTS = 4


@dataclasses.dataclass(frozen=True)
class PlannedServer:
    server: Server
    priority: int
    #: None for a server that stays as it is, which is no loss.
    outcome: Outcome | None


class PlanRow(NamedTuple):
    server: str
    name: str
    priority: int
    host: str
    #: One of "evacuated", "stranded", "left" and "evicted".
    outcome: str
    destination: str | None
    reason: str | None


class HostPlanner:
    def __init__(
        self,
        compute: ComputeApi,
        hosts: Mapping[str, HostOverview],
        options: cfg.ConfigOpts,
    ) -> None:
        self._compute, self._placement = compute, PlacementApi(compute.access)
        self._hosts, self._priorities = hosts, conf.priority.settings(options)
        self._evacuation = conf.evacuation.settings(options)
        self._preemption = conf.preemption.settings(options)
        self._options, self._features = options, FeatureReader(compute)
        self._with_traits = functools.cache(self._read_providers)
        self._suitable = functools.cache(self._find_suitable)
        self._rule = conf.placement.settings(options)
        self._paused = {name for name, host in hosts.items() if host.paused_until}
        #: The servers of the hosts whose snapshots have been taken.
        self._residents: dict[str, Server] = {}

    @functools.cached_property
    def servers(self) -> Mapping[str | None, list[Server]]:
        """All servers, by host."""
        found = defaultdict(list)
        for server in self._compute.servers({}):
            found[server.host].append(server)
        return found

    @functools.cached_property
    def zones(self) -> Mapping[str, str | None]:
        """By server, the zone to which it is pinned. One that is missing may be."""
        zones = {each.service.zone for each in self._hosts.values()}
        if len(zones) <= 1 or not self._compute.is_newer_than_ocata():
            return {}
        api = ComputeApi(self._compute.access, PINNED_ZONE)
        key = "pinned_availability_zone"
        views = api.pages("/servers/detail", {"all_tenants": "1"}, "servers", "id")
        with suppress_refusal(HTTPStatus.NOT_ACCEPTABLE):
            return {each["id"]: each[key] or None for each in views if key in each}
        return {}

    def of(self, host: HostOverview, *, hindered: bool = True) -> list[PlannedServer]:
        """Return what would become of the host's servers, highest priority first.

        With hindered false, whatever would prevent the host's fencing is ignored.
        """
        dry_run, now = self._options.uniserver.dry_run, clock.now()
        unfenced = str(why_not_fenced(host, dry_run) or "") if hindered else ""
        environment = conf.auth.environment(self._options)
        evacuees = EvacueeReader(
            self._compute, self._priorities, environment, thorough=True
        )
        found = evacuees.of_living(host.name)
        outcomes: dict[str, Outcome | None] = {}
        moving = []
        for each in found:
            verdict = evacuation.judge(each.case, [host.name], now, self._evacuation)
            if verdict.need is EvacuationNeed.NOTHING:
                outcomes[each.server.id] = None
            elif each.case.local_disk and verdict.obstacle and host.status.dry_run:
                why = "its host is in a dry run, and so has published no store"
                outcomes[each.server.id] = Outcome(None, reason=unfenced or why)
            elif why := unfenced or str(verdict.obstacle or ""):
                outcomes[each.server.id] = Outcome(None, reason=why)
            else:
                moving.append(self._inspect(each, host))
        if moving:
            outcomes |= self._outcomes(moving, host)
        planned = (
            PlannedServer(c.server, c.case.rank.priority, outcomes[c.server.id])
            for c in found
        )
        return sorted(planned, key=lambda each: (-each.priority, each.server.id))

    def rows(self, host: HostOverview) -> list[PlanRow]:
        """Return the plan with a row for each of its servers, and for each victim."""
        rows = []
        for each in self.of(host):
            server, outcome = each.server, each.outcome
            who = (server.id, server.name, each.priority, host.name)
            if outcome is None:
                rows.append(PlanRow(*who, "left", None, "it is not meant to run"))
            elif (destination := outcome.destination) is None:
                rows.append(PlanRow(*who, "stranded", None, outcome.reason))
            else:
                rows.append(PlanRow(*who, "evacuated", destination, None))
                evicted = ("evicted", None, f"it makes room for {server.id}")
                rows += [
                    PlanRow(v.id, v.name, v.rank.priority, destination, *evicted)
                    for v in outcome.victims
                ]
        return rows

    def situation(
        self, newcomer: decision.Newcomer, past: decision.PastEvictions | None = None
    ) -> decision.Situation:
        """Return all that the scheduler's decision rests on, apart from the hosts."""
        return decision.Situation(
            newcomer,
            self._rule,
            self._preemption,
            past=past or decision.PastEvictions(),
            paused_hosts=self._paused,
        )

    def snapshot(self, host: HostOverview) -> HostSnapshot:
        """Return a host's room and servers. That takes two calls to placement."""
        return self._snapshot(host, self.servers.get(host.name, ()))

    def _snapshot(self, host: HostOverview, servers: Sequence[Server]) -> HostSnapshot:
        api, provider = self._placement, host.provider
        environment = conf.auth.environment(self._options, host.status.verifies_images)
        self._residents |= {each.id: each for each in servers}
        return HostSnapshot(
            host.name,
            host.status,
            HostUsage(api.inventories(provider), api.consumers(provider)),
            [each.resident(self._priorities, environment) for each in servers],
            quarantined=bool(host.quarantined_until),
            heat=host.heat,
        )

    def snapshots(
        self, hosts: Iterable[HostOverview], readers: int = READERS
    ) -> list[HostSnapshot]:
        """Return the snapshots of these hosts, and read this many at once."""
        if readers == 1:
            return list(map(self.snapshot, hosts))
        # The threads must not each list the servers.
        _ = self.servers
        with futures.ThreadPoolExecutor(readers) as pool:
            return list(pool.map(self.snapshot, hosts))

    def moving_server(
        self,
        each: Evacuee,
        source: HostOverview,
        held: Mapping[str, Resources],
        zone: str | None,
    ) -> MovingServer:
        """Return what an evacuee needs. The arguments are those of needs()."""
        found = self.needs(each.server, source, held, zone)
        if evacuation.waits_for_free_room(each.case):
            return dataclasses.replace(found, free_room_only=True)
        return found

    def needs(
        self,
        server: Server,
        source: HostOverview,
        held: Mapping[str, Resources],
        zone: str | None,
    ) -> MovingServer:
        """Return what a server needs, given its allocation by provider and its zone."""
        specs = server.extra_specs
        store = "" if server.on_volumes else source.status.store
        hosts, unproven = self._suitable(store, zone, self._providers(specs))
        return MovingServer(
            server.id,
            server.rank(self._priorities),
            # In a migration, the allocation is on the other host already.
            held.get(source.provider) or eviction_plan.total(held.values()),
            hosts,
            self._group(server.id),
            SpecialNeeds.of_flavor(specs),
            # The scheduler cannot make room on several providers for one server.
            free_room_only=len(held) != 1,
            unproven=unproven,
            project=server.project,
        )

    def predict(
        self, moving: list[MovingServer], hosts: list[Destination]
    ) -> Mapping[str, Outcome]:
        """Plan until each victim's past and obstacles have been read, which is slow."""
        past, api, options = decision.PastEvictions(), self._compute, self._options
        while True:
            situation = functools.partial(self.situation, past=past)
            weight = options.uniserver.weight_multiplier
            outcomes = what_if.predict(moving, hosts, situation, weight)
            chosen = {each.id for found in outcomes.values() for each in found.victims}
            if not (unread := chosen - past.last_evicted.keys()):
                return outcomes
            last = {server: evictions.last_time(api, server) for server in unread}
            past = decision.PastEvictions(
                self._evictions_of_last_hour,
                {**past.last_evicted, **last},
                past.spared.union(filter(self._has_obstacle, unread)),
            )

    @functools.cached_property
    def _evictions_of_last_hour(self) -> Mapping[Account, int]:
        return evictions.of_last_hour(self._compute, self._options, READERS)

    def _has_obstacle(self, victim: str) -> bool:
        server = self._residents[victim]
        verifies = self._hosts[server.host or ""].status.verifies_images
        environment = conf.auth.environment(self._options, verifies)
        features = self._features.read(server)
        return bool(server.resident(self._priorities, environment, features).obstacle)

    def _inspect(self, each: Evacuee, source: HostOverview) -> MovingServer:
        claim = self._placement.claim(each.server.id)
        held = claim.resources if claim else {}
        return self.moving_server(each, source, held, self._zone(each.server, source))

    def _find_suitable(
        self, store: str, zone: str | None, providers: frozenset[str] | None
    ) -> tuple[frozenset[str], frozenset[str]]:
        """Return the hosts that have all three, and those whose store is assumed."""
        published = {host.status.store for host in self._hosts.values()}
        matches = {
            each: stores.match(store, each, published) if store else Match.PROVEN
            for each in published
        }
        found = {
            name: matches[host.status.store]
            for name, host in self._hosts.items()
            if matches[host.status.store] is not Match.NONE
            and zone in (None, host.service.zone)
            and (providers is None or host.provider in providers)
        }
        assumed = (name for name, match in found.items() if match is Match.ASSUMED)
        return frozenset(found), frozenset(assumed)

    def _zone(self, server: Server, source: HostOverview) -> str | None:
        with suppress_refusal(HTTPStatus.NOT_ACCEPTABLE, HTTPStatus.NOT_FOUND):
            view = self._compute.send(PINNED_ZONE, "GET", f"/servers/{server.id}")
            return view["server"]["pinned_availability_zone"] or None
        return source.service.zone

    def _providers(self, specs: Mapping[str, str]) -> frozenset[str] | None:
        signs = {"required": "", "forbidden": "!"}
        traits = sorted(
            signs[value] + key.removeprefix("trait:")
            for key, value in specs.items()
            if key.startswith("trait:") and value in signs
        )
        return self._with_traits(*traits) if traits else None

    def _read_providers(self, *traits: str) -> frozenset[str]:
        try:
            return frozenset(self._placement.providers(*traits))
        except Refused:
            # Nova's own question would be refused too.
            return frozenset()

    @functools.cached_property
    def _hard_groups(self) -> list[Mapping[str, Any]]:
        """The server groups, except the soft ones, which forbid nothing."""
        views = self._compute.server_groups()
        return [v for v in views if v["policy"] in ("affinity", "anti-affinity")]

    @functools.cached_property
    def _members(self) -> dict[str, Mapping[str, Any]]:
        return {each: view for view in self._hard_groups for each in view["members"]}

    @functools.cached_property
    def groups(self) -> dict[str, ServerGroup]:
        """The hard server groups by member. All servers are listed for it."""
        placed = {s.id: s for host in self._hosts for s in self.servers.get(host, ())}
        found: dict[str, ServerGroup] = {}
        for view in self._hard_groups:
            most = int(view["rules"].get("max_server_per_host", 1))
            apart = view["policy"] == "anti-affinity"
            members = frozenset(m for m in view["members"] if m in placed)
            stopped = frozenset(m for m in members if placed[m].state == "stopped")
            group = ServerGroup(members, most if apart else None, stopped)
            found |= dict.fromkeys(members, group)
        return found

    def _group(self, server: str) -> ServerGroup | None:
        """Return a server's group. Only for affinity must all servers be listed."""
        if not (view := self._members.get(server)):
            return None
        if view["policy"] == "affinity":
            return self.groups.get(server)
        most = int(view["rules"].get("max_server_per_host", 1))
        return ServerGroup(frozenset(view["members"]), most)

    def _outcomes(
        self, moving: list[MovingServer], source: HostOverview
    ) -> Mapping[str, Outcome]:
        """Plan on a shortlist if that has room for all, since a large fleet is slow."""
        others = [h for h in self._hosts.values() if h.usable and h is not source]
        mates = {h.name for h in others if source.rack and h.rack == source.rack}

        def on(hosts: Iterable[HostSnapshot]) -> Mapping[str, Outcome]:
            marked = (
                h._replace(quarantined=True) if h.name in mates else h for h in hosts
            )
            return self.predict(moving, list(map(Destination, marked)))

        def alone(host: HostOverview) -> HostSnapshot:
            return self._snapshot(host, self._compute.servers_on(host.name))

        # An affinity group may have to join its other members, wherever they are.
        tied = any(each.group and each.group.most is None for each in moving)
        if (
            len(others) > LARGE_FLEET
            and not tied
            and self._compute.is_newer_than_ocata()
        ):
            with futures.ThreadPoolExecutor(READERS) as pool:
                found = on(pool.map(alone, self._shortlist(moving, others, mates)))
            # The shortlist misses no free room, but may miss a possible eviction.
            evicting = (
                each.id
                for each in moving
                if may_preempt(each.rank, each.purpose, self._preemption)
                and not each.free_room_only
            )
            if all(found[each].destination or found[each].capped for each in evicting):
                return found
        return on(self.snapshots(others))

    def _shortlist(
        self, moving: list[MovingServer], others: list[HostOverview], mates: set[str]
    ) -> list[HostOverview]:
        """Return each server's best hosts: more than its peers can fill or rule out."""
        usages, chosen = self._placement.usages("MEMORY_MB"), set[str]()

        def order(server: MovingServer, host: HostOverview) -> tuple[float, ...]:
            tier = what_if.newcomer_of([server]).tier(host.status, self._rule)
            free = usages[host.provider].free if host.provider in usages else {}
            short = not free or any(
                free.get(name, amount) < amount
                for name, amount in server.resources.items()
            )
            shunned = host.name in mates or bool(host.quarantined_until)
            weight = placement.weight(host.status, server.rank, self._rule, shunned)
            unproven = host.name in server.unproven
            doubts = tier is None, short, unproven, tier or 0, host.heat
            return *doubts, -weight, -free.get("MEMORY_MB", 0)

        for server in moving:
            able = (each for each in others if each.name in server.hosts)
            peers = len(server.group.members) if server.group else 0
            most = len(moving) + peers + _SPARE_HOSTS
            best = heapq.nsmallest(most, able, key=functools.partial(order, server))
            chosen.update(each.name for each in best)
        return [each for each in others if each.name in chosen]


def why_not_fenced(host: HostOverview, dry_run: bool) -> Reason | None:
    """Return why the host would not be fenced, even with a fence device that works."""
    if dry_run:
        return Reason("recovery_dry_run", "the recovery service is in a dry run")
    if host.paused_until:
        return Reason("host_paused", "its host is paused")
    # Only if a host announces its clean stops can its death be recognised.
    announces = host.summary is not None and host.summary.announces_stop
    if host.service.disabled_by_operator and not announces:
        return Reason("host_disabled", "its host is disabled, and so is never fenced")
    return None
