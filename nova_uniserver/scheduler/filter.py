"""Keeps servers off the hosts that their priority, or their rescue, forbids."""

from collections.abc import Iterable
from typing import Any

from nova.scheduler import filters
from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compat.scheduler import group_policy
from nova_uniserver.policy.power.meters import Heat, HotHosts
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import placement, refusals
from nova_uniserver.policy.scheduling.placement import Purpose, Timeliness
from nova_uniserver.policy.scheduling.stores import Match
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.outage import FleetReporter, Outage
from nova_uniserver.scheduler import refusal, request
from nova_uniserver.scheduler.dependencies import WHO, Identity
from nova_uniserver.scheduler.moves import facts, maintenance


class UniServerFilter(filters.BaseHostFilter):
    # A rebuild stays on its host, whatever state that is in.
    RUN_ON_REBUILD = False

    def __init__(self) -> None:
        options = conf.checked(cfg.CONF)
        #: The only one in this scheduler. The filter can run without our manager.
        self.executor = Executor(WHO, options.uniserver.dry_run)
        self._priorities = conf.priority.settings(options)
        self._rule = conf.placement.settings(options)
        self._api = PlacementApi(conf.auth.access(options))
        self.identity = Identity(self._api)
        cache_time = options.uniserver.fleet_cache_time
        self._parked, reporter = set[str](), FleetReporter(WHO)
        self.fleet = Fleet(
            self._api, self._rule, cache_time, reporter, lambda: self._parked
        )
        self._outage = Outage(WHO, "tell why a server moves", reason="move_purpose")
        self._zones = Outage(WHO, "read the zone of a server's volumes", reason="zone")
        self._marks = Outage(WHO, "read the maintenance marks", reason="maintenance")
        self._in_maintenance = set[str]()
        self._hot = HotHosts()

    def filter_all(self, hosts: Iterable[Any], spec: Any) -> list[Any]:
        hosts = list(hosts)
        if request.is_rebuild(spec):
            return hosts
        if hosts and not (hosts := request.keeping_overrides(hosts, spec)):
            refusal.note_rule(refusals.OVERRIDE)
            return []
        if not (hosts := self._in_service(self._in_the_volumes_zone(hosts, spec))):
            return []
        if not (hosts := self._cool_enough(hosts, spec)):
            return []
        hosts = self._usable_for_a_rescue(hosts, spec)
        rank = request.rank(spec, self._priorities)
        # Where even a drain may use every host, the purpose need not be read.
        admitted = self._admitted(hosts, rank, Purpose.DRAIN)
        if len(admitted) == len(hosts):
            return hosts
        purpose = self._purpose(spec)
        admitted = self._admitted(hosts, rank, purpose)
        relaxed = self._admitted(hosts, rank, purpose, trouble=True)
        if len(relaxed) > len(admitted) and self.fleet.in_trouble(fresh=not admitted):
            admitted = relaxed
        if not admitted and purpose is Purpose.BOOT:
            admitted = self._despite_lost_volumes(hosts, spec, rank)
        code, why = (
            "state_rule",
            f"their state or margins forbid priority {rank.priority}",
        )
        rule = refusals.DRAIN_STATE if purpose.drains else refusals.STATE
        statuses = (marks.status(h.stats) for h in hosts)
        if not admitted and all(map(placement.has_lost_storage, statuses)):
            code, why, rule = "storage_rule", "they have lost a store", refusals.STORAGE
        if not admitted:
            refusal.note_rule(rule)
        dry_run, refused = self.executor.dry_run, len(hosts) - len(admitted)
        if refused and (dry_run or not admitted):
            self.executor.report(
                Kind.DRY_RUN if dry_run else Kind.REFUSED,
                f"{'would refuse' if dry_run else 'refused'} {refused} of the "
                f"{len(hosts)} hosts with room for the {purpose} of server "
                f"{spec.instance_uuid}, because {why}",
                spec.instance_uuid,
                reason=code,
            )
        return hosts if dry_run else admitted

    def host_passes(self, host_state: Any, spec: Any) -> bool:
        return bool(self.filter_all([host_state], spec))

    def last_resorts_last(self, hosts: list[Any], spec: Any) -> list[Any]:
        """Sort the hosts so that no weigher can lift one that is a last resort."""
        if self.executor.dry_run:
            return hosts
        rank, now = request.rank(spec, self._priorities), clock.now()
        hosts = sorted(
            hosts,
            key=lambda h: (
                not placement.suits(marks.status(h.stats), rank, self._rule),
                self._hot.heat(h.host, now),
            ),
        )
        try:
            return self._safest_first(hosts, spec) if len(hosts) > 1 else hosts
        except Exception as error:
            self._outage.failed(error)
            return hosts

    def _safest_first(self, hosts: list[Any], spec: Any) -> list[Any]:
        move = request.move(spec, self.identity)
        if not (move and (move.rescue or move.evacuation)):
            return hosts
        store, grouped = move.source.store, group_policy(spec) == "affinity"
        if not move.rescue:
            # It may be ours after all, if no user of ours is known.
            return sorted(hosts, key=lambda host: move.match(host, spec, store))
        return sorted(
            hosts,
            key=lambda host: (
                move.failures.setbacks[host.host],
                move.match(host, spec, store),
                # Stock Nova may refuse the first member of a group.
                grouped and not facts.runs_our_service(host),
                move.heartbeat(host),
            ),
        )

    def _in_service(self, hosts: list[Any]) -> list[Any]:
        """Return the hosts that are not in maintenance, by the last marks read."""
        if self.executor.dry_run or not hosts:
            return hosts
        try:
            found = maintenance.read()
            self._parked = found.parked
        except Exception as error:
            self._marks.failed(error)
            closed = self._in_maintenance
        else:
            self._marks.worked()
            closed = self._in_maintenance = set(found.in_force)
            self._hot = found.hot
        if not (hosts := [each for each in hosts if each.host not in closed]):
            refusal.note_rule(refusals.MAINTENANCE)
        return hosts

    def _cool_enough(self, hosts: list[Any], spec: Any) -> list[Any]:
        """Return the hosts that are not too hot for this request, by the same marks."""
        hot, now = self._hot, clock.now()
        cool = [each for each in hosts if hot.heat(each.host, now) is not Heat.HOT]
        if len(cool) == len(hosts) or not Heat.HOT.refuses(self._purpose(spec)):
            return hosts
        if not cool:
            refusal.note_rule(refusals.HEAT)
        return cool

    def _in_the_volumes_zone(self, hosts: list[Any], spec: Any) -> list[Any]:
        if self.executor.dry_run or not hosts:
            return hosts
        try:
            hosts, rule = facts.in_the_volumes_zone(hosts, spec), refusals.ZONE
        except Exception as error:
            self._zones.failed(error)
            hosts, rule = [], refusals.UNKNOWN_ZONE
        else:
            self._zones.worked()
        if not hosts:
            refusal.note_rule(rule)
        return hosts

    def _usable_for_a_rescue(self, hosts: list[Any], spec: Any) -> list[Any]:
        """Return the hosts that see the server's disks and are not silent.

        Any other host would give it a new disk, or would keep it waiting.
        """
        try:
            move = request.move(spec, self.identity)
            if not (move and move.rescue):
                return hosts
            store, rule = move.source.store, refusals.STORE
            hosts = [h for h in hosts if move.match(h, spec, store) is not Match.NONE]
            if hosts and not self.executor.dry_run:
                rule = refusals.HEARTBEAT
                hosts = [
                    h for h in hosts if move.heartbeat(h) is not Timeliness.OVERDUE
                ]
        except Exception as error:
            self._outage.failed(error)
            hosts, rule = hosts if facts.on_volumes(spec) else [], refusals.UNKNOWN_MOVE
        else:
            self._outage.worked()
        if not hosts:
            refusal.note_rule(rule)
        return hosts

    def _admitted(
        self, hosts: list[Any], rank: Rank, purpose: Purpose, trouble: bool = False
    ) -> list[Any]:
        admits, status, rule = placement.admits, marks.status, self._rule
        return [
            h for h in hosts if admits(status(h.stats), rank, purpose, trouble, rule)
        ]

    def _despite_lost_volumes(
        self, hosts: list[Any], spec: Any, rank: Rank
    ) -> list[Any]:
        if "is_bfv" in spec and spec.is_bfv:
            return []
        statuses = placement.despite_lost_volumes(
            [marks.status(h.stats) for h in hosts]
        )
        return [
            host
            for host, status in zip(hosts, statuses, strict=True)
            if placement.admits(status, rank, Purpose.BOOT, False, self._rule)
        ]

    def _purpose(self, spec: Any) -> Purpose:
        try:
            purpose = request.purpose(spec, self.identity)
        except Exception as error:
            self._outage.failed(error)
            # The strictest: raising would put a running server into ERROR.
            return Purpose.DRAIN
        if purpose.drains or purpose is Purpose.MOVE:
            self._outage.worked()
        return purpose
