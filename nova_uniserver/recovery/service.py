"""Ties the recovery service's loops together."""

import contextlib
import functools
import math
import shlex
import shutil
from collections.abc import Callable

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.images import ImageApi
from nova_uniserver.cloud.marks.aggregate import FLEET, Login
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.conf.fencing import DEFAULT_PROBE, FencingSettings
from nova_uniserver.conf.types import from_group
from nova_uniserver.exception import BadInput, Deposed
from nova_uniserver.policy.power.cycle import CycleSettings
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.recovery import WHO
from nova_uniserver.recovery.detection.crash_kernels import CrashKernelListener
from nova_uniserver.recovery.detection.databases import Databases
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.detection.maintenance import OccupancyCheck
from nova_uniserver.recovery.detection.nodes import Nodes
from nova_uniserver.recovery.detection.storage import StorageMonitor
from nova_uniserver.recovery.fencing.blocklist.blocks import Blocklist
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.recovery.fencing.fence import Fence
from nova_uniserver.recovery.fencing.release import Release
from nova_uniserver.recovery.fencing.trust import DeviceMonitor
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.recovery.fencing.watch import Watch
from nova_uniserver.recovery.gauges import GaugeLoops
from nova_uniserver.recovery.incidents.recorder import IncidentRecorder
from nova_uniserver.recovery.leadership import Leadership
from nova_uniserver.recovery.moves.drains import Drains
from nova_uniserver.recovery.moves.evacuations import Evacuations
from nova_uniserver.recovery.moves.fenced_hosts import FencedHosts
from nova_uniserver.recovery.moves.loop import MoveLoop
from nova_uniserver.recovery.moves.published_states import PublishedStates
from nova_uniserver.recovery.moves.restores import Restores
from nova_uniserver.recovery.notices import DrainNotices, NoticeUpkeep
from nova_uniserver.recovery.power import meters
from nova_uniserver.recovery.power.governor import Governor
from nova_uniserver.recovery.power.observation import FleetObserver
from nova_uniserver.recovery.power.parking import Parker
from nova_uniserver.recovery.power.switches import Switches
from nova_uniserver.recovery.priority_monitor import PriorityMonitor
from nova_uniserver.recovery.repair.allocations import AllocationRepair, StaleHolds
from nova_uniserver.recovery.repair.attachments import LeftoverAttachments
from nova_uniserver.recovery.repair.mark_store import RestoringMarkStore
from nova_uniserver.recovery.repair.snapshots import Snapshots
from nova_uniserver.recovery.repair.victims import Victims
from nova_uniserver.recovery.report import Reporter
from nova_uniserver.recovery.watchdog import Watchdog
from nova_uniserver.reporting import events
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.gauges import GaugeStore
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import FleetReporter, Outage
from nova_uniserver.status import gauges, notices, power
from nova_uniserver.status.drains import DrainReader
from nova_uniserver.status.evacuees import EvacueeReader
from nova_uniserver.status.groups import AffinityGroups

# Seconds that a stopping service waits for all its loops to finish their rounds.
STOP_TIMEOUT = 5.0
_COMPARE_RETRY, _NODES_RETRY = 60.0, 10.0
# Seconds for which one round listens for crash kernels.
_LISTEN = 0.5
#: One round of a loop. It returns the seconds to the next, or None to await a wake-up.
_Job = Callable[[], float | None]


class RecoveryService:
    """Runs each loop in a thread. All that a successor needs is in the cloud."""

    def __init__(self, options: cfg.ConfigOpts) -> None:
        access, dry_run = conf.auth.access(options), options.uniserver.dry_run
        placement, compute = PlacementApi(access), ComputeApi(access)
        self._placement, self._compute = placement, compute
        self._settings = conf.recovery.settings(options)
        self._fencing = conf.fencing.settings(options)
        _check_probe(self._fencing)
        # A dry run must not keep the lock from a service that would act.
        url = None if dry_run else options.uniserver_recovery.coordination_url
        self.leadership = Leadership(url)
        self._executor = Executor(WHO, dry_run, self._verify)
        self._mark_store = RestoringMarkStore(self._compute, self._fencing.rack_key)
        self._allocations = AllocationRepair(compute, placement, self._executor)
        self._priorities = conf.priority.settings(options)
        self._environment = conf.auth.environment(options)
        self._notices = NoticeUpkeep(
            compute, placement, self._mark_store, self._executor
        )
        self._describing = contextlib.ExitStack()
        self._stopped = False
        self._loops: dict[str, Loop] = {}
        self._add(self._campaign, "choose the active one", reason="leadership")
        self._placement_seen = -math.inf
        if url:
            self._add(self._reach_placement, "reach placement", reason="placement")
        self._add(self._if_active(self._record_user), "record its user", reason="login")
        restores = self._add_move_loop(options)
        self._add_victim_loops(options, restores)
        self._add_parking_loop(options, restores)
        self.gauges = GaugeStore()
        self._add_report_loop(restores)
        self._add_priority_loops(options)
        if not dry_run:
            self._add_incident_loop()
        hang_timeout = options.uniserver_recovery.hang_timeout
        self._watched = dict(self._loops)
        self.watchdog = Watchdog(self._watched.values(), hang_timeout)
        self.watchdog.follow_requests(access.session)
        # Recovery works without these, so neither watchdog nor report knows them.
        if meters.wanted(options):
            self._add_meter_loop(options)
        if options.uniserver_governor.enabled:
            governor = Governor(self.heartbeat_monitor, self._executor, options)
            self._add_slow(governor.run, "govern the margins", reason="governor")
        if options.uniserver_reporting.metrics:
            self._add_gauge_loops(options)

    def start(self) -> None:
        describe = notices.describer(self._compute, self._priorities)
        self._describing.enter_context(events.describing(describe))
        for loop in self._loops.values():
            loop.start()

    def stop(self) -> None:
        self._stopped = True
        self._device_monitor.close()
        for loop in self._loops.values():
            loop.stop()
        deadline = clock.monotonic() + STOP_TIMEOUT
        for loop in self._loops.values():
            loop.join(max(0.0, deadline - clock.monotonic()))
        self._crash_kernels.close()
        self.leadership.resign()
        self._describing.close()

    def watch(self) -> float:
        """Poll the heartbeats and act on them. Return the seconds to the next poll."""
        snapshot = self.heartbeat_monitor.poll()
        if self.leadership.active:
            with contextlib.suppress(Deposed):
                self._mark_store.repair(snapshot.marks, self._executor)
                self._watch.act(snapshot)
            if self._parker.has_work(snapshot.marks):
                self._loops["parking"].wake()
        return self._fencing.watch_interval

    def _add_move_loop(self, options: cfg.ConfigOpts) -> Restores:
        compute, placement, executor = self._compute, self._placement, self._executor
        fence = self._add_fencing_loops(options)
        self._fenced_hosts = fenced_hosts = self._make_fenced_hosts(fence, options)
        interval = self._fencing.watch_interval
        drains = Drains(
            compute,
            PublishedStates(compute, placement, interval),
            DrainReader(compute, self._priorities, self._environment),
            self.heartbeat_monitor,
            self._mark_store,
            Fleet(
                placement,
                conf.placement.settings(options),
                options.uniserver.fleet_cache_time,
                FleetReporter(WHO),
                self._parked_hosts,
            ),
            self._allocations,
            executor,
            conf.drain.settings(options),
            lambda: self._loops["drains"].wake(),
            lambda: self._loops["moves"].wake(),
            DrainNotices(self._notices, conf.notices.settings(options)),
        )
        restores = Restores(
            fenced_hosts,
            self._settings,
            conf.preemption.settings(options),
            lambda: self._loops["victims"].wake(),
        )
        self._move_loop = loop = MoveLoop(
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

        def move() -> float | None:
            name_user()
            return loop.run()

        self._add(self._if_active(move), "move servers", reason="moves")
        self._add(self._if_active(drains.run), "drain", reason="drains")
        return restores

    def _add_fencing_loops(self, options: cfg.ConfigOpts) -> Fence:
        compute, store, executor = self._compute, self._mark_store, self._executor
        settings, interval = self._fencing, self._fencing.watch_interval
        devices, nodes = Devices(settings.devices_file), Nodes(compute, self._placement)
        self._devices = devices

        def is_host(name: str) -> bool:
            unused = name in nodes.nodeless and not devices.levels(name)
            return not (unused or name in nodes.bare_metal)

        def list_nodes() -> float:
            nodes.refresh(monitor.compute_services())
            return interval

        def check_disabled() -> float:
            if snapshot := monitor.snapshot:
                late = filter(monitor.late, snapshot.hosts)
                nodes.check_disabled((snapshot.services[h] for h in late), executor)
            return interval

        def wake() -> None:
            self._fenced_hosts.wake()
            self._loops["moves"].wake()

        services = compute.services
        if settings.databases:
            cells = Databases(settings.databases, compute)
            self._add(cells.compare, "watch every cell", _COMPARE_RETRY, reason="cells")
            services = cells.services
        self.heartbeat_monitor = monitor = HeartbeatMonitor(
            services,
            store,
            settings.guards,
            settings.report_interval,
            is_host,
            nodes.is_disabled,
            nodes.is_unchecked,
        )
        blocks = Blocklist(
            compute, store, monitor, devices, nodes.cpu_info, executor, settings
        )
        self._add(self._if_active(blocks.run), "lift blocks in Ceph", reason="blocks")
        readers = monitor.beat_since, settings.agent_timeout, blocks.proves_address
        self._device_monitor = DeviceMonitor(devices, store, executor, *readers)
        verifier = PowerVerifier(monitor, devices, nodes, settings, wake, blocks)
        offer = functools.partial(self.leadership.offer, 3 * interval)
        storage = StorageMonitor(
            compute, self._placement, monitor, executor, conf.storage.settings(options)
        )
        evidence = verifier, self._add_crash_kernel_loop(devices), storage
        fence = Fence(
            compute,
            store,
            monitor,
            devices,
            nodes,
            *evidence,
            executor,
            settings,
            offer,
        )
        self._watch = Watch(fence, lambda: self._loops["watch"].wake(), wake)
        self._add(self._if_active(storage.run), "watch the storage", reason="storage")
        self._add(self.watch, "watch the heartbeats", reason="watch")
        self._add(list_nodes, "list the compute nodes", _NODES_RETRY, reason="nodes")
        self._add(check_disabled, "check disabled hosts", reason="disabled")
        occupancy = OccupancyCheck(compute, monitor, executor, interval)
        self._add(occupancy.run, "check hosts in maintenance", reason="occupancy")
        read_devices = self._if_active(self._device_monitor.run)
        self._add(read_devices, "read fence devices", reason="devices")
        return fence

    def _add_crash_kernel_loop(self, devices: Devices) -> CrashKernelListener:
        listener = CrashKernelListener(devices, self._fencing.kdump_listen)

        def listen() -> float:
            if self.leadership.active:
                listener.listen(_LISTEN)
                return 0
            listener.close()
            return _LISTEN

        # A dry run must not keep the port from a service that would act.
        if listener.needed and not self._executor.dry_run:
            self._add(listen, "listen for crash kernels", reason="kdump")
        self._crash_kernels = listener
        return listener

    def _make_fenced_hosts(self, fence: Fence, options: cfg.ConfigOpts) -> FencedHosts:
        compute, placement, executor = self._compute, self._placement, self._executor
        evacuees = EvacueeReader(compute, self._priorities, self._environment, executor)
        allocations, settings = self._allocations, conf.evacuation.settings(options)
        shared = evacuees, fence.power_verifier, allocations, executor, settings
        return FencedHosts(
            compute,
            self._mark_store,
            self.heartbeat_monitor,
            evacuees,
            Evacuations(compute, placement, *shared),
            Release(compute, self._mark_store, *shared),
            allocations,
            executor,
            self._watch.more_expected,
            self._settings.interval,
        )

    def _add_victim_loops(self, options: cfg.ConfigOpts, restores: Restores) -> None:
        compute, placement, executor = self._compute, self._placement, self._executor
        settings, stale_holds = self._settings, StaleHolds(placement, compute, executor)
        snapshots = Snapshots(
            compute, ImageApi(compute.access), executor, settings.interval
        )
        victims = Victims(
            compute,
            self._allocations,
            restores,
            lambda: self._loops["moves"].wake(),
            executor,
            self._priorities,
            settings,
            snapshots,
            self._notices,
        )
        attachments = LeftoverAttachments(compute, executor, settings.interval)

        def repair_holds() -> float:
            stale_holds.run()
            return settings.interval

        add = self._add_slow
        add(repair_holds, "repair stale holds", reason="holds")
        add(victims.run, "check evicted servers", reason="victims")
        add(attachments.run, "delete leftover volume attachments", reason="attachments")
        add(snapshots.run, "delete the snapshots of former victims", reason="snapshots")

    def _add_parking_loop(self, options: cfg.ConfigOpts, restores: Restores) -> None:
        """Add a loop that sleeps while parking is off and has left no mark."""
        drains = self._move_loop.drains

        def offer_room() -> None:
            self._fenced_hosts.wake()
            self._loops["moves"].wake()
            drains.offer_room()

        observer = FleetObserver(
            self._compute,
            self._placement,
            self.heartbeat_monitor,
            Switches(self._devices, self._fencing.agent_timeout),
            self._priorities,
            self._environment,
        )
        self._parker = Parker(
            observer,
            self._mark_store,
            drains.fleet,
            drains,
            restores.victims,
            self._executor,
            conf.power.settings(options),
            from_group(CycleSettings, options.uniserver_power),
            options.uniserver_power.interval,
            self._fencing.watch_interval,
            lambda: self._loops["parking"].wake(),
            offer_room,
        )
        self._add(self._if_active(self._parker.run), "park hosts", reason="parking")

    def _parked_hosts(self) -> list[str]:
        snapshot = self.heartbeat_monitor.snapshot
        found = snapshot.marks.parking if snapshot else {}
        return [host for host, mark in found.items() if mark.stage.off]

    def _add_priority_loops(self, options: cfg.ConfigOpts) -> None:
        monitor = PriorityMonitor(
            self._compute, self._mark_store, self._executor, options
        )

        def compare() -> float:
            return monitor.compare(active=self.leadership.active)

        interval, add = self._settings.interval, self._add_slow
        self._add(compare, "compare the services' options", interval, reason="compare")
        add(monitor.publish, "publish its options", reason="settings")
        add(monitor.check_flavors, "check the flavors", reason="flavors")
        add(monitor.check_projects, "check exempt_projects", reason="projects")

    def _add_report_loop(self, restores: Restores) -> None:
        def stalled() -> dict[str, bool]:
            hanging = self.watchdog.hanging()
            loops = self._watched.items()
            found = {name: e.failing or e.name in hanging for name, e in loops}
            return found | self._move_loop.failing()

        reporter = Reporter(
            self._mark_store,
            self.heartbeat_monitor,
            self._executor,
            self.gauges,
            lambda: self.leadership.active,
            stalled,
            lambda: restores.waiting,
            has_devices=bool(self._fencing.devices_file),
            interval=self._fencing.watch_interval,
        )
        self._add(reporter.run, "report that it works", reason="report")

    def _add_gauge_loops(self, options: cfg.ConfigOpts) -> None:
        loops = GaugeLoops(
            self._compute, options, self.gauges, lambda: self.leadership.active
        )
        often = options.uniserver_reporting.gauge_interval
        seldom = options.uniserver_capacity.interval
        job = loops.job("fleet", gauges.fleet, often)
        self._add(job, "count the hosts", often, reason="fleet_gauges")
        job = loops.job("servers", gauges.servers, often)
        self._add(job, "count the servers", often, reason="server_gauges")
        job = loops.job("capacity", gauges.capacity, seldom)
        self._add(
            job, "check the capacity", min(often, seldom), reason="capacity_gauges"
        )
        if meters.wanted(options):
            job = loops.job("power", power.gauges, often)
            self._add(job, "read the power", often, reason="power_gauges")

    def _add_meter_loop(self, options: cfg.ConfigOpts) -> None:
        recorder = meters.MeterRecorder(
            self._compute,
            self.heartbeat_monitor,
            self._devices,
            self._executor,
            lambda: self.leadership.active and not self._stopped,
            options,
        )
        self._add_slow(recorder.run, "record the meters", reason="meters")

    def _add_incident_loop(self) -> None:
        recorder = IncidentRecorder(
            self._compute.access,
            self.heartbeat_monitor,
            self._executor,
            lambda: self.leadership.active,
            self._fencing,
            self._settings.interval,
        )
        self._add(recorder.run, "record incidents", reason="incidents")

    def _add(self, job: _Job, words: str, retry: float = 0, *, reason: str) -> None:
        """Add a loop. The reason code of its outages is also its name."""
        retry = retry or self._fencing.watch_interval
        outage = Outage(WHO, words, reason=reason)
        self._loops[reason] = Loop(f"uniserver-{reason}", job, outage, retry)

    def _add_slow(self, job: _Job, words: str, *, reason: str) -> None:
        """Add a loop that only the active service runs, and that retries slowly."""
        self._add(self._if_active(job), words, self._settings.interval, reason=reason)

    def _campaign(self) -> float:
        patience = self._fencing.guards.silence + self._settings.interval
        obstacle = None
        if not self.heartbeat_monitor.snapshot:
            obstacle = Reason("no_heartbeats", "it cannot read the heartbeats")
        elif clock.monotonic() - self._placement_seen > patience:
            obstacle = Reason("no_placement", "it cannot reach placement")
        self.leadership.campaign(obstacle)
        return self._fencing.watch_interval

    def _reach_placement(self) -> float:
        self._placement.find([("name", "uniserver")])
        self._placement_seen = clock.monotonic()
        return self._settings.interval

    def _record_user(self) -> None:
        store, login = self._mark_store, Login(self._compute.user())
        if store.read().user != login.user:
            self._executor.write(lambda: store.write((Login, FLEET, login)))

    def _if_active(self, job: _Job) -> _Job:
        """Return a job that runs this one only while this is the active service."""

        def run() -> float | None:
            with contextlib.suppress(Deposed):
                if self.leadership.active:
                    return job()
            return min(self._fencing.watch_interval, self._settings.interval)

        return run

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
