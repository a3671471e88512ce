"""What the recovery service would do if a host died now. It only reads."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent import futures
from http import HTTPStatus

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks, times
from nova_uniserver.cloud.api import suppress_refusal
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.cloud.marks import charges
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.recovery import evacuation, what_if
from nova_uniserver.policy.recovery.evacuation import EvacuationNeed
from nova_uniserver.policy.recovery.what_if import MovingServer, Outcome, ServerGroup
from nova_uniserver.policy.scheduling import eviction_decision as decision
from nova_uniserver.policy.scheduling import eviction_plan, stores
from nova_uniserver.policy.scheduling.budget import Account
from nova_uniserver.policy.scheduling.eviction_decision import HostSnapshot, HostUsage
from nova_uniserver.policy.scheduling.preemption import CAP_WINDOW, SpecialNeeds
from nova_uniserver.policy.scheduling.stores import Match
from nova_uniserver.policy.scheduling.victims import low_priority
from nova_uniserver.status.evacuees import Evacuee, EvacueeReader
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.zone_ties import PINNED_ZONE

_READERS = 8


@dataclasses.dataclass(frozen=True)
class PlannedServer:
    server: Server
    priority: int
    #: None for a server that stays as it is, which is no loss.
    outcome: Outcome | None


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

    @functools.cached_property
    def servers(self) -> Mapping[str | None, list[Server]]:
        """All servers, by host."""
        found = defaultdict(list)
        for server in self._compute.servers({}):
            found[server.host].append(server)
        return found

    def of(self, host: HostOverview, *, hindered: bool = True) -> list[PlannedServer]:
        """Return what would become of the host's servers, highest priority first.

        With hindered false, whatever would prevent the host's fencing is ignored.
        """
        dry_run, now = self._options.uniserver.dry_run, clock.now()
        unfenced = _why_not_fenced(host, dry_run) if hindered else ""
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
                moving.append(self._moving_server(each, host))
        if moving:
            outcomes |= self._predict(moving, self._destinations(host))
        planned = (
            PlannedServer(c.server, c.case.rank.priority, outcomes[c.server.id])
            for c in found
        )
        return sorted(planned, key=lambda each: (-each.priority, each.server.id))

    def _predict(
        self, moving: list[MovingServer], hosts: list[HostSnapshot]
    ) -> Mapping[str, Outcome]:
        """Plan until each victim's past and obstacles have been read, which is slow."""
        past, options = decision.PastEvictions(), self._options
        settings = conf.placement.settings(options), self._preemption
        paused = {name for name, host in self._hosts.items() if host.paused_until}

        def situation(newcomer: decision.Newcomer) -> decision.Situation:
            return decision.Situation(
                newcomer, *settings, past=past, paused_hosts=paused
            )

        while True:
            weight = options.uniserver.weight_multiplier
            outcomes = what_if.predict(moving, hosts, situation, weight)
            chosen = {each.id for found in outcomes.values() for each in found.victims}
            if not (unread := chosen - past.last_evicted.keys()):
                return outcomes
            past = decision.PastEvictions(
                past.used if past.last_evicted else self._last_hour(),
                {**past.last_evicted, **{s: self._last_evicted(s) for s in unread}},
                past.spared.union(filter(self._has_obstacle, unread)),
            )

    def _last_hour(self) -> Mapping[Account, int]:
        """Return the evictions that count against the cap, with all projects as one.

        Each server that has changed and is a possible victim costs a call.
        """
        since = clock.now() - CAP_WINDOW
        changed = self._compute.servers(times.changes_since(since))

        def accounts(server: Server) -> Iterator[Account]:
            for started, request, _ in self._evictions(server.id):
                if started > since:
                    events = self._compute.events(server.id, request)
                    note = next((each.get("traceback") for each in events), None)
                    yield charges.decode(note, request)

        settings, priorities = self._preemption, self._priorities
        low = [
            each for each in changed if low_priority(each.rank(priorities), settings)
        ]
        with futures.ThreadPoolExecutor(_READERS) as pool:
            return sum(pool.map(Counter, map(accounts, low)), Counter[Account]())

    def _last_evicted(self, server: str) -> float:
        return max(
            (when for when, _, went in self._evictions(server) if went), default=0
        )

    def _evictions(self, server: str) -> list[tuple[float, str, bool]]:
        """Return the time and request ID of each eviction, and whether it succeeded."""
        return [
            (times.seconds(a["start_time"]), a["request_id"], not a["message"])
            for a in self._compute.actions_if_any(server)
            if a["action"] == marks.EVICT_ACTION
        ]

    def _has_obstacle(self, victim: str) -> bool:
        server = next(s for on in self.servers.values() for s in on if s.id == victim)
        verifies = self._hosts[server.host or ""].status.verifies_images
        environment = conf.auth.environment(self._options, verifies)
        features = self._features.read(server)
        return bool(server.resident(self._priorities, environment, features).obstacle)

    def _moving_server(self, each: Evacuee, source: HostOverview) -> MovingServer:
        server, specs = each.server, each.server.extra_specs
        claim = self._placement.claim(server.id)
        held = claim.resources if claim else {}
        store = "" if server.on_volumes else source.status.store
        zone, providers = self._zone(server, source), self._providers(specs)
        published = {host.status.store for host in self._hosts.values()}
        matches = {
            name: stores.match(store, host.status.store, published)
            for name, host in self._hosts.items()
            if store
        }
        return MovingServer(
            server.id,
            each.case.rank,
            # In a migration, the allocation is on the other host already.
            held.get(source.provider) or eviction_plan.total(held.values()),
            {
                host.name
                for host in self._hosts.values()
                if matches.get(host.name) is not Match.NONE
                and zone in (None, host.service.zone)
                and (providers is None or host.provider in providers)
            },
            self._groups.get(server.id),
            SpecialNeeds.of_flavor(specs),
            # The scheduler cannot make room on several providers for one server.
            free_room_only=len(held) != 1 or evacuation.waits_for_free_room(each.case),
            unproven={name for name in matches if matches[name] is Match.ASSUMED},
            project=server.project,
        )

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
        servers, api, priorities = self.servers, self._placement, self._priorities

        def read(host: HostOverview) -> HostSnapshot:
            return HostSnapshot(
                host.name,
                host.status,
                HostUsage(api.inventories(host.provider), api.consumers(host.provider)),
                [each.resident(priorities) for each in servers.get(host.name, ())],
                quarantined=bool(host.quarantined_until)
                or (host.rack is not None and host.rack == source.rack),
            )

        with futures.ThreadPoolExecutor(_READERS) as pool:
            return list(pool.map(read, others))


def _why_not_fenced(host: HostOverview, dry_run: bool) -> str:
    if dry_run:
        return "the recovery service is in a dry run"
    if host.paused_until:
        return "its host is paused"
    # Only if a host announces its clean stops can its death be recognised.
    announces = host.summary is not None and host.summary.announces_stop
    if host.service.disabled_by_operator and not announces:
        return "its host is disabled, and so is never fenced"
    return ""
