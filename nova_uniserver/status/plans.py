"""What the recovery service would do if a host died now. It only reads."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from concurrent import futures
from http import HTTPStatus

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud.api import Api
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.recovery import evacuation, what_if
from nova_uniserver.policy.recovery.evacuation import EvacuationNeed
from nova_uniserver.policy.recovery.what_if import MovingServer, Outcome, ServerGroup
from nova_uniserver.policy.scheduling import eviction_plan, stores
from nova_uniserver.policy.scheduling.eviction_decision import (
    HostSnapshot,
    HostUsage,
    PastEvictions,
)
from nova_uniserver.policy.scheduling.preemption import SpecialNeeds
from nova_uniserver.policy.scheduling.stores import Match
from nova_uniserver.policy.scheduling.victims import Resident, low_priority
from nova_uniserver.status import evictions
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader
from nova_uniserver.status.hosts import HostOverview

_READERS = 8
# The first microversion that tells whether a server is bound to its zone.
_PINNED_ZONE = "2.96"


@dataclasses.dataclass(frozen=True)
class PlannedServer:
    server: Server
    priority: int
    #: None for a server that stays as it is, which is no loss.
    fate: Outcome | None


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
        self._rules = what_if.SchedulerRules(
            conf.placement.settings(options),
            conf.preemption.settings(options),
            options.uniserver.weight_multiplier,
        )
        self._options, self._features = options, FeatureReader(compute)
        self._inspected = functools.cache(self._inspect)
        self._dry_run = options.uniserver.dry_run
        self._with_traits = functools.cache(self._read_providers)

    @functools.cached_property
    def servers(self) -> Mapping[str | None, list[Server]]:
        """All servers, by host."""
        found = collections.defaultdict(list)
        for server in self._compute.servers({}):
            found[server.host].append(server)
        return found

    def of(self, host: HostOverview, *, hindered: bool = True) -> list[PlannedServer]:
        """Return what would become of the host's servers, highest priority first.

        With hindered false, whatever would prevent the host's fencing is ignored.
        """
        unfenced = _why_not_fenced(host, self._dry_run) if hindered else ""
        evacuees = EvacueeReader.read_only(
            self._compute,
            self._priorities,
            None,
            conf.auth.environment(self._options),
            thorough=True,
        )
        found = evacuees.of_living(host.name)
        outcomes: dict[str, Outcome | None] = {}
        moving = []
        for each in found:
            verdict = evacuation.judge(
                each.case, [host.name], clock.now(), self._evacuation
            )
            if verdict.need is EvacuationNeed.NOTHING:
                outcomes[each.server.id] = None
            elif each.case.local_disk and verdict.reason and host.status.dry_run:
                why = "its host is in a dry run, and so has published no store"
                outcomes[each.server.id] = Outcome(None, reason=unfenced or why)
            elif why := unfenced or verdict.reason:
                outcomes[each.server.id] = Outcome(None, reason=why)
            else:
                moving.append(self._moving_server(each, host))
        if moving:
            outcomes |= self._predict(moving, self._destinations(host))
        return sorted(
            (
                PlannedServer(c.server, c.case.rank.priority, outcomes[c.server.id])
                for c in found
            ),
            key=lambda each: (-each.priority, each.server.id),
        )

    def _predict_with_past(
        self, moving: list[MovingServer], destinations: list[HostSnapshot]
    ) -> dict[str, Outcome]:
        """Predict, and read only those past evictions that can change the result."""
        past = PastEvictions()
        while True:
            outcomes = what_if.predict(moving, destinations, self._rules, past)
            chosen = {
                victim.id for each in outcomes.values() for victim in each.victims
            }
            if not (unread := chosen - past.last_evicted.keys()):
                return outcomes
            used = (
                past.used
                if past.last_evicted
                else evictions.last_hour(self._compute, self._may_be_victim)
            )
            times = evictions.last_evicted(self._compute, unread)
            past = PastEvictions(used, {**past.last_evicted, **times})

    def _may_be_victim(self, server: Server) -> bool:
        return low_priority(server.rank(self._priorities), self._rules.preemption)

    def _predict(
        self, moving: list[MovingServer], destinations: list[HostSnapshot]
    ) -> Mapping[str, Outcome]:
        """Plan until no victim has an obstacle. Finding one takes several calls."""
        while True:
            outcomes = self._predict_with_past(moving, destinations)
            chosen = (
                self._inspected(v.id) for f in outcomes.values() for v in f.victims
            )
            if not (spared := {each.id: each for each in chosen if each.obstacle}):
                return outcomes
            destinations = [
                dataclasses.replace(
                    r, residents=[spared.get(e.id, e) for e in r.residents]
                )
                for r in destinations
            ]

    def _inspect(self, victim: str) -> Resident:
        server = next(s for on in self.servers.values() for s in on if s.id == victim)
        verifies = self._hosts[server.host or ""].status.verifies_images
        environment = conf.auth.environment(self._options, verifies)
        return server.resident(
            self._priorities, environment, self._features.read(server)
        )

    def _moving_server(self, each: Evacuee, source: HostOverview) -> MovingServer:
        server, specs = each.server, each.server.extra_specs
        claim = self._placement.claim(server.id)
        held = claim.resources if claim else {}
        store = "" if server.on_volumes else source.status.store
        zone, providers = self._zone(server, source), self._providers(specs)
        return MovingServer(
            server.id,
            each.case.rank,
            # In a migration, the allocation is on the other host already.
            held.get(source.provider) or eviction_plan.total(held.values()),
            {
                host.name
                for host in self._hosts.values()
                if (not store or self._match(store, host) is not Match.NONE)
                and zone in (None, host.service.zone)
                and (providers is None or host.provider in providers)
            },
            self._groups.get(server.id),
            SpecialNeeds.of_flavor(specs),
            # The scheduler cannot make room on several providers for one server.
            free_room_only=len(held) != 1 or evacuation.waits_for_free_room(each.case),
            unproven={
                host.name
                for host in self._hosts.values()
                if store and self._match(store, host) is Match.ASSUMED
            },
            project=server.project,
        )

    def _match(self, store: str, host: HostOverview) -> Match:
        return stores.match(store, host.status.store, self._stores)

    @functools.cached_property
    def _stores(self) -> set[str]:
        return {host.status.store for host in self._hosts.values()}

    def _zone(self, server: Server, source: HostOverview) -> str | None:
        access = self._compute.access
        api = Api(access, "compute", access.compute_endpoint, _PINNED_ZONE)
        try:
            view = api.call("GET", f"/servers/{server.id}")["server"]
        except Refused as error:
            if error.status not in (HTTPStatus.NOT_ACCEPTABLE, HTTPStatus.NOT_FOUND):
                raise
            return source.service.zone
        return view["pinned_availability_zone"] or None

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
    def _groups(self) -> dict[str, ServerGroup]:
        """The server groups by member, except the soft ones, which forbid nothing."""
        placed = {s.id: s for host in self._hosts for s in self.servers.get(host, ())}
        found: dict[str, ServerGroup] = {}
        for view in self._compute.server_groups():
            if view["policy"] in ("affinity", "anti-affinity"):
                most = int(view["rules"].get("max_server_per_host", 1))
                apart = view["policy"] == "anti-affinity"
                members = frozenset(placed.keys() & view["members"])
                stopped = frozenset(m for m in members if placed[m].state == "stopped")
                group = ServerGroup(members, most if apart else None, stopped)
                found |= dict.fromkeys(members, group)
        return found

    def _destinations(self, source: HostOverview) -> list[HostSnapshot]:
        others = [h for h in self._hosts.values() if h.usable and h is not source]
        residents = {
            host.name: [
                each.resident(self._priorities)
                for each in self.servers.get(host.name, ())
            ]
            for host in others
        }

        def read(host: HostOverview) -> HostSnapshot:
            return HostSnapshot(
                host.name,
                host.status,
                HostUsage(
                    self._placement.inventories(host.provider),
                    self._placement.consumers(host.provider),
                ),
                residents[host.name],
                quarantined=bool(host.quarantined_until)
                or (host.rack is not None and host.rack == source.rack),
                paused=bool(host.paused_until),
            )

        with futures.ThreadPoolExecutor(_READERS) as pool:
            return list(pool.map(read, others))


def _why_not_fenced(host: HostOverview, dry_run: bool) -> str:
    if dry_run:
        return "the recovery service is in a dry run"
    if host.paused_until:
        return "its host is paused"
    # Only a host that announces a clean stop can be told from one that has died.
    announces = host.summary is not None and host.summary.announces_stop
    if host.service.disabled_by_operator and not announces:
        return "its host is disabled, and so is never fenced"
    return ""
