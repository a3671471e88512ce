"""Ties the recovery service's loops together."""

import functools
import math
import shlex
import shutil
import time
from collections.abc import Callable

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.images import ImageApi
from nova_uniserver.cloud.marks.aggregate import FLEET, Login
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.conf.fencing import DEFAULT_PROBE, FencingSettings
from nova_uniserver.exception import BadInput, Deposed
from nova_uniserver.recovery import WHO
from nova_uniserver.recovery.detection.databases import Databases
from nova_uniserver.recovery.detection.disabled_hosts import DisabledHosts
from nova_uniserver.recovery.detection.guest_lists import GuestLists
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot, HeartbeatMonitor
from nova_uniserver.recovery.detection.nodes import Nodes
from nova_uniserver.recovery.detection.watch import Watch
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.recovery.fencing.fence import Fence
from nova_uniserver.recovery.fencing.release import Release
from nova_uniserver.recovery.fencing.threads import FenceThreads
from nova_uniserver.recovery.fencing.trust import DeviceMonitor
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.recovery.leadership import Leadership
from nova_uniserver.recovery.moves.drains import Drains
from nova_uniserver.recovery.moves.evacuations import Evacuations
from nova_uniserver.recovery.moves.fenced_hosts import FencedHosts
from nova_uniserver.recovery.moves.loop import MoveLoop
from nova_uniserver.recovery.moves.published_states import PublishedStates
from nova_uniserver.recovery.moves.restores import Restores
from nova_uniserver.recovery.priority_monitor import PriorityMonitor
from nova_uniserver.recovery.repair.allocations import AllocationRepair, UnusedClaims
from nova_uniserver.recovery.repair.attachments import LeftoverAttachments
from nova_uniserver.recovery.repair.mark_store import RestoringMarkStore
from nova_uniserver.recovery.repair.snapshots import Snapshots
from nova_uniserver.recovery.repair.stale_holds import StaleHolds
from nova_uniserver.recovery.repair.victims import Victims
from nova_uniserver.recovery.watchdog import Watchdog
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.fleet import FleetReporter
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.status.drains import DrainReader
from nova_uniserver.status.evacuees import EvacueeReader
from nova_uniserver.status.groups import AffinityGroups

# Seconds that a stopping service waits for all its loops to finish their rounds.
STOP_TIMEOUT = 5.0
_COMPARE_RETRY, _NODES_RETRY = 60.0, 10.0


class RecoveryService:
    """All that a successor needs is in Nova and placement."""

    def __init__(self, options: cfg.ConfigOpts) -> None:
        access, dry_run = conf.auth.access(options), options.uniserver.dry_run
        self._placement, self._compute = PlacementApi(access), ComputeApi(access)
        self._settings = conf.recovery.settings(options)
        self._fencing = conf.fencing.settings(options)
        _check_probe(self._fencing)
        # A dry run must not keep the lock from a service that would act.
        url = None if dry_run else options.uniserver_recovery.coordination_url
        self.leadership = Leadership(url)
        self._executor = Executor(WHO, dry_run, self._verify)
        self._board = RestoringMarkStore(self._compute, self._fencing.rack_key)
        self._stopped = False
        self._loops: dict[str, Loop] = {}
        self._add("leadership", self._campaign, "choose the active one")
        self._placement_seen = -math.inf
        if url:
            self._add("placement", self._reach_placement, "reach placement")
        self._add("login", lambda: self._if_active(self._sign), "record its user")
        self._add_victim_loops(options, self._add_move_loop(options))
        self._add_priority_loops(options)
        hang_timeout = options.uniserver_recovery.hang_timeout
        self.watchdog = Watchdog(self._loops.values(), hang_timeout)
        self.watchdog.follow_requests(access.session)

    def start(self) -> None:
        for loop in self._loops.values():
            loop.start()

    def stop(self) -> None:
        self._stopped = True
        self._monitor.close()
        for loop in self._loops.values():
            loop.stop()
        deadline = time.monotonic() + STOP_TIMEOUT
        for loop in self._loops.values():
            loop.join(max(0.0, deadline - time.monotonic()))
        self.leadership.resign()

    def watch(self) -> float:
        """One pass over all heartbeats. Returns the seconds until the next."""
        sight = self.heartbeat_monitor.look()
        self._if_active(lambda: self._act(sight))
        return self._fencing.watch_interval

    def _act(self, sight: FleetSnapshot) -> None:
        self._board.repair(sight.marks, self._executor)
        self._watch.act(sight)

    def _identify_hosts(self) -> float:
        self._nodes.refresh(self.heartbeat_monitor.compute_services())
        return self._fencing.watch_interval

    def _judge_disabled_hosts(self) -> float:
        if sight := self.heartbeat_monitor.sight:
            late = filter(self.heartbeat_monitor.late, sight.hosts)
            self._disabled.judge(sight.services[host] for host in late)
        return self._fencing.watch_interval

    def _add_move_loop(self, options: cfg.ConfigOpts) -> Restores:
        compute, placement, executor = self._compute, self._placement, self._executor
        self._fenced_hosts = fenced_hosts = self._add_host_loops(options)
        interval = self._fencing.watch_interval
        drains = Drains(
            compute,
            PublishedStates(compute, placement, interval),
            DrainReader(
                compute, conf.priority.settings(options), conf.auth.environment(options)
            ),
            self.heartbeat_monitor,
            self._board,
            Fleet(
                placement,
                conf.placement.settings(options),
                options.uniserver.fleet_cache_time,
                FleetReporter(WHO),
            ),
            fenced_hosts.allocations,
            executor,
            conf.drain.settings(options),
        )
        restores = Restores(
            fenced_hosts,
            self._settings,
            conf.preemption.settings(options),
            lambda: self._loops["victims"].wake(),
        )
        loop = MoveLoop(
            placement,
            AffinityGroups(compute),
            fenced_hosts,
            drains,
            restores,
            conf.recovery.limits(options),
            interval,
        )

        @functools.cache
        def name_user() -> None:
            """Tell the hosts, once, which of Nova's requests are ours."""
            name = marks.user_class(compute.user())
            executor.write(lambda: placement.create_resource_class(name))

        def move() -> float:
            name_user()
            return loop.run()

        self._add("moves", lambda: self._if_active(move), "move servers")
        return restores

    def _add_host_loops(self, options: cfg.ConfigOpts) -> FencedHosts:
        compute, placement, executor = self._compute, self._placement, self._executor
        fencing, settings = self._fencing, conf.evacuation.settings(options)
        board, devices = self._board, Devices(fencing.devices_file)
        self._nodes = nodes = Nodes(compute, placement)
        self._disabled = DisabledHosts(compute, nodes, executor)

        def is_host(name: str) -> bool:
            unused = name in nodes.nodeless and not devices.levels(name)
            return not (unused or name in nodes.bare_metal)

        def offer_the_lock() -> None:
            self.leadership.offer(3 * fencing.watch_interval)

        def wake() -> None:
            self._fenced_hosts.wake()
            self._loops["moves"].wake()

        services = compute.services
        if fencing.databases:
            databases = Databases(fencing.databases, compute)
            self._add("cells", databases.compare, "watch every cell", _COMPARE_RETRY)
            services = databases.services
        self.heartbeat_monitor = heartbeat_monitor = HeartbeatMonitor(
            services, board, fencing.guards, is_host, self._disabled.left_alone
        )
        self._monitor = monitor = DeviceMonitor(
            devices,
            board,
            executor,
            heartbeat_monitor.beat_since,
            fencing.agent_timeout,
        )
        power_verifier = PowerVerifier(
            heartbeat_monitor, devices, GuestLists(nodes), fencing, wake
        )
        fence = Fence(
            compute,
            board,
            heartbeat_monitor,
            devices,
            nodes,
            power_verifier,
            executor,
            fencing,
            offer_the_lock,
        )
        fences = FenceThreads(fence.run, fencing.retry_interval, wake)
        self._watch = Watch(
            compute, board, heartbeat_monitor, fences, executor, fencing.guards, wake
        )
        evacuees = EvacueeReader(
            compute,
            placement,
            conf.priority.settings(options),
            executor,
            environment=conf.auth.environment(options),
        )
        allocations = AllocationRepair(compute, placement, executor)
        evacuating = Evacuations(
            compute,
            placement,
            evacuees,
            power_verifier,
            allocations,
            executor,
            settings,
        )
        fenced = FencedHosts(
            compute,
            board,
            heartbeat_monitor,
            evacuees,
            evacuating,
            Release(
                compute,
                board,
                evacuees,
                power_verifier,
                allocations,
                executor,
                settings,
            ),
            allocations,
            executor,
            self._watch.more_expected,
            self._settings.interval,
        )

        self._add("watch", self.watch, "watch the heartbeats")
        self._add("nodes", self._identify_hosts, "list the compute nodes", _NODES_RETRY)
        self._add("disabled", self._judge_disabled_hosts, "look after disabled hosts")
        self._add("devices", lambda: self._if_active(monitor.run), "read fence devices")
        return fenced

    def _add_victim_loops(self, options: cfg.ConfigOpts, restores: Restores) -> None:
        compute, placement, executor = self._compute, self._placement, self._executor
        settings, stale_holds = self._settings, StaleHolds(placement, compute, executor)
        snapshots = Snapshots(
            compute, ImageApi(compute.access), executor, settings.interval
        )
        victims = Victims(
            compute,
            UnusedClaims(placement, compute, executor),
            restores,
            lambda: self._loops["moves"].wake(),
            executor,
            conf.priority.settings(options),
            settings,
            snapshots,
        )

        def repair() -> float:
            self._if_active(stale_holds.run)
            return settings.interval

        self._add("holds", repair, "repair stale holds", settings.interval)
        self._add(
            "victims",
            lambda: self._if_active(victims.run),
            "look after evicted servers",
            settings.interval,
        )
        attachments = LeftoverAttachments(compute, executor, settings.interval)
        self._add(
            "attachments",
            lambda: self._if_active(attachments.run),
            "delete leftover volume attachments",
            settings.interval,
        )
        self._add(
            "snapshots",
            lambda: self._if_active(snapshots.run),
            "delete the snapshots of former victims",
            settings.interval,
        )

    def _add_priority_loops(self, options: cfg.ConfigOpts) -> None:
        monitor = PriorityMonitor(self._compute, self._board, self._executor, options)
        interval = self._settings.interval

        def compare() -> float:
            return monitor.compare(active=self.leadership.active)

        self._add("compare", compare, "compare the services' options", interval)
        for name, job, words in (
            ("settings", monitor.publish, "publish its options"),
            ("flavors", monitor.check_flavors, "check the flavors"),
            ("projects", monitor.check_projects, "check exempt_projects"),
        ):
            self._add(name, functools.partial(self._if_active, job), words, interval)

    def _add(
        self, name: str, job: Callable[[], float | None], words: str, retry: float = 0
    ) -> None:
        retry = retry or self._fencing.watch_interval
        outage = Outage(self._executor.who, words)
        self._loops[name] = Loop(f"uniserver-{name}", job, outage, retry)

    def _campaign(self) -> float:
        patience = self._fencing.guards.silence + self._settings.interval
        obstacle = None
        if not self.heartbeat_monitor.sight:
            obstacle = "it cannot read the heartbeats"
        elif time.monotonic() - self._placement_seen > patience:
            obstacle = "it cannot reach placement"
        self.leadership.campaign(obstacle)
        return self._fencing.watch_interval

    def _reach_placement(self) -> float:
        self._placement.find([("name", "uniserver")])
        self._placement_seen = time.monotonic()
        return self._settings.interval

    def _sign(self) -> None:
        board, login = self._board, Login(self._compute.user())
        if board.read().user != login.user:
            self._executor.write(lambda: board.write((Login, FLEET, login)))

    def _if_active(self, job: Callable[[], float | None]) -> float | None:
        try:
            if self.leadership.active:
                return job()
        except Deposed:
            pass
        return min(self._fencing.watch_interval, self._settings.interval)

    def _verify(self) -> None:
        if self._stopped:
            raise Deposed("this service is stopping")
        self.leadership.verify()


def _check_probe(settings: FencingSettings) -> None:
    command = settings.probe_command
    own = command and command != shlex.split(DEFAULT_PROBE)
    if settings.devices_file and own and not shutil.which(command[0]):
        raise BadInput(
            f"[{conf.fencing.GROUP}] probe_command: {command[0]} is not installed"
        )
