"""Ties the recovery service's loops together."""

import functools
import math
import shlex
import shutil
import time
from collections.abc import Callable

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud.board import FLEET, Login
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.images import ImageApi
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.conf.fencing import DEFAULT_PROBE, FencingSettings
from nova_uniserver.exception import BadInput, Deposed
from nova_uniserver.recovery.absence import Absence
from nova_uniserver.recovery.attachments import LeftoverAttachments
from nova_uniserver.recovery.books import Books
from nova_uniserver.recovery.casualties import Casualties
from nova_uniserver.recovery.databases import Databases
from nova_uniserver.recovery.disabled_hosts import DisabledHosts
from nova_uniserver.recovery.evacuating import Evacuating
from nova_uniserver.recovery.fence import Fence
from nova_uniserver.recovery.fenced import Fenced
from nova_uniserver.recovery.fences import Fences
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.recovery.fencing.trust import DeviceMonitor
from nova_uniserver.recovery.guest_lists import GuestLists
from nova_uniserver.recovery.leadership import Leadership
from nova_uniserver.recovery.lookout import Lookout, Sight
from nova_uniserver.recovery.nodes import Nodes
from nova_uniserver.recovery.priority_monitor import PriorityMonitor
from nova_uniserver.recovery.release import Release
from nova_uniserver.recovery.remembered_board import RememberedBoard
from nova_uniserver.recovery.restoring import Restoring
from nova_uniserver.recovery.snapshots import Snapshots
from nova_uniserver.recovery.stale_holds import StaleHolds
from nova_uniserver.recovery.strays import Strays
from nova_uniserver.recovery.victims import Victims
from nova_uniserver.recovery.voice import WHO, Voice
from nova_uniserver.recovery.watch import Watch
from nova_uniserver.recovery.watchdog import Watchdog
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage

# Seconds that a stopping service waits for all its loops to finish their rounds.
STOP_TIMEOUT = 5.0
_COMPARE_RETRY, _NODES_RETRY = 60.0, 10.0


class Recovery:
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
        self._voice = Voice(dry_run, self._verify)
        self._board = RememberedBoard(self._compute, self._fencing.rack_key)
        self._stopped = False
        self._loops: dict[str, Loop] = {}
        self._add("leadership", self._campaign, "choose the active one")
        self._placement_seen = -math.inf
        if url:
            self._add("placement", self._reach_placement, "reach placement")
        self._add("login", lambda: self._if_active(self._sign), "record its user")
        self._add_victim_loops(options, self._add_host_loops(options))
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
        sight = self.lookout.look()
        self._if_active(lambda: self._act(sight))
        return self._fencing.watch_interval

    def _act(self, sight: Sight) -> None:
        self._board.repair(sight.marks, self._voice)
        self._watch.act(sight)

    def _identify_hosts(self) -> float:
        self._nodes.refresh(self.lookout.compute_services())
        return self._fencing.watch_interval

    def _judge_disabled_hosts(self) -> float:
        if sight := self.lookout.sight:
            late = filter(self.lookout.late, sight.hosts)
            self._disabled.judge(sight.services[host] for host in late)
        return self._fencing.watch_interval

    def _add_host_loops(self, options: cfg.ConfigOpts) -> Evacuating:
        compute, placement, voice = self._compute, self._placement, self._voice
        fencing, settings = self._fencing, conf.evacuation.settings(options)
        board, devices = self._board, Devices(fencing.devices_file)
        self._nodes = nodes = Nodes(compute, placement)
        self._disabled = DisabledHosts(compute, nodes, voice)

        def is_host(name: str) -> bool:
            unused = name in nodes.nodeless and not devices.levels(name)
            return not (unused or name in nodes.bare_metal)

        def offer_the_lock() -> None:
            self.leadership.offer(3 * fencing.watch_interval)

        def wake() -> None:
            self._loops["evacuate"].wake()

        services = compute.services
        if fencing.databases:
            databases = Databases(fencing.databases, compute)
            self._add("cells", databases.compare, "watch every cell", _COMPARE_RETRY)
            services = databases.services
        self.lookout = lookout = Lookout(
            services, board, fencing.guards, is_host, self._disabled.left_alone
        )
        self._monitor = monitor = DeviceMonitor(
            devices, board, voice, lookout.beat_since, fencing.agent_timeout
        )
        absence = Absence(lookout, devices, GuestLists(nodes), fencing, wake)
        fence = Fence(
            compute,
            board,
            lookout,
            devices,
            nodes,
            absence,
            voice,
            fencing,
            offer_the_lock,
        )
        fences = Fences(fence.run, fencing.retry_interval, wake)
        self._watch = Watch(
            compute, board, lookout, fences, voice, fencing.guards, wake
        )
        casualties = Casualties(
            compute,
            placement,
            conf.priority.settings(options),
            voice,
            environment=conf.auth.environment(options),
        )
        books = Books(compute, placement, voice)
        evacuating = Evacuating(
            compute, placement, casualties, absence, books, voice, settings
        )
        fenced = Fenced(
            compute,
            board,
            lookout,
            casualties,
            evacuating,
            Release(compute, board, casualties, absence, books, voice, settings),
            books,
            voice,
            self._watch.more_expected,
            self._settings.interval,
        )

        self._add("watch", self.watch, "watch the heartbeats")
        self._add("nodes", self._identify_hosts, "list the compute nodes", _NODES_RETRY)
        self._add("disabled", self._judge_disabled_hosts, "look after disabled hosts")
        self._add("devices", lambda: self._if_active(monitor.run), "read fence devices")
        self._add("evacuate", lambda: self._if_active(fenced.run), "evacuate")
        return evacuating

    def _add_victim_loops(
        self, options: cfg.ConfigOpts, evacuating: Evacuating
    ) -> None:
        compute, placement, voice = self._compute, self._placement, self._voice
        settings, stale_holds = self._settings, StaleHolds(placement, compute, voice)
        snapshots = Snapshots(
            compute, ImageApi(compute.access), voice, settings.interval
        )
        victims = Victims(
            compute,
            Strays(placement, compute, voice),
            Restoring(
                placement,
                compute,
                voice,
                settings,
                evacuating,
                conf.preemption.settings(options),
            ),
            voice,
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
        attachments = LeftoverAttachments(compute, voice, settings.interval)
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
        monitor = PriorityMonitor(self._compute, self._board, self._voice, options)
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
        self._loops[name] = Loop(f"uniserver-{name}", job, Outage(WHO, words), retry)

    def _campaign(self) -> float:
        patience = self._fencing.guards.silence + self._settings.interval
        obstacle = None
        if not self.lookout.sight:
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
            self._voice.quietly(lambda: board.write((Login, FLEET, login)))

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
