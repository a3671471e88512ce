"""Notices that the host has lost a store, and publishes that.

Whatever can hang has a loop of its own: each store's probe, the calls to libvirt, and
the publication. The loop that judges does no I/O, and no loop takes a lock of Nova's.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.compat import ceph, compute, threads
from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.compute.guests import store as disk_store
from nova_uniserver.compute.health import publication
from nova_uniserver.compute.storage import probes
from nova_uniserver.compute.storage.guests import GuestExaminer, GuestResumer
from nova_uniserver.compute.storage.latency import LatencyWatch
from nova_uniserver.compute.storage.stores import WatchedStore
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health import storage
from nova_uniserver.policy.health.storage import (
    LOST_AFTER,
    Guest,
    GuestHistory,
    GuestVerdict,
    LostStore,
    StorageReport,
)
from nova_uniserver.policy.scheduling.placement import StoragePath
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage

if TYPE_CHECKING:
    from nova_uniserver.compat.libvirt_disks import LibvirtDisks

# Seconds for which a cluster is still probed after its last volume has left the host.
_UNUSED_TIME = 86400.0


class _Examination(NamedTuple):
    #: When it ended, on the monotonic clock and by the wall clock.
    ended: float = -math.inf
    ended_at: float = 0.0
    guests: Mapping[str, Guest] = {}
    histories: Mapping[str, GuestHistory] = {}


class StorageWatch(Collaborator):
    def __init__(self, manager: Any) -> None:
        super().__init__(manager)
        settings = conf.storage.settings(cfg.CONF)
        self._interval = settings.probe_interval
        #: Only the loop that judges replaces this list, and only as a whole.
        self._stores: list[WatchedStore] = []
        self._mounted = ""
        self._examination = _Examination()
        self._verdict = GuestVerdict.UNKNOWN
        self._reset = self._published_loss = False
        self._loops: dict[str, Loop] = {}
        self._stopped = False
        self.latency = LatencyWatch(
            Path(cfg.CONF.uniserver_sources.sysfs_root),
            self._settings.state_file.with_suffix(".latency"),
            settings,
        )
        self.libvirt = open_libvirt(manager.driver)
        if self.libvirt:
            self._examiner = GuestExaminer(self.libvirt, self._interval)
            self._resumer = GuestResumer(manager, self.libvirt, self._interval)

    @property
    def lost(self) -> bool:
        """Whether the host has lost its own store. Volumes concern only some guests."""
        return any(each.loss and not each.for_volumes for each in self._stores)

    def fails_for(self, server: str) -> bool:
        """Return whether one of the server's stores is lost, or has missed a probe."""
        now = clock.monotonic()
        return any(
            each.loss or (each.informative and each.failing_for(now) >= self._interval)
            for each in self._stores_of(server)
        )

    def answered_since(self, server: str, moment: float) -> bool:
        """Return whether the server's stores have answered a probe begun since then.

        If not, a probe begins at once. A probe that can show nothing is no obstacle.
        """
        waiting = [
            each
            for each in self._stores_of(server)
            if each.loss
            or (each.informative and not each.faulty and each.answered <= moment)
        ]
        for each in waiting:
            each.loop.wake()
        return not waiting

    def status(self) -> tuple[StoragePath, StorageReport]:
        """Return what the host publishes. It does no I/O."""
        stores = [(each, each.loss) for each in self._stores]
        lost = {each: loss for each, loss in stores if loss}
        path = StoragePath.VOLUMES_LOST if lost else StoragePath.OK
        if not all(each.for_volumes for each in lost):
            path = StoragePath.LOST
        return path, StorageReport(
            tuple(lost.values()),
            self._verdict if lost else GuestVerdict.UNKNOWN,
            self._mounted,
            self._examination.ended_at if lost else 0.0,
            {
                s.probe.name: s.answered_at
                for s, loss in stores
                if s.answered_at and not loss
            },
        )

    def start(self) -> None:
        """Probe the stores before the host's first heartbeat, and from then on."""
        summary = publication.last(self._context, self._host)
        last = summary.storage if summary else StorageReport()
        found = list(self._own_probes(cfg.CONF, last))
        # A host that has been emptied has no guest that names its volumes' cluster.
        for loss in last.lost:
            if loss.name.startswith(probes.CLUSTER) and self.libvirt:
                monitors = loss.name.removeprefix(probes.CLUSTER).split(",")
                found.append(probes.MonitorProbe(monitors, self._interval))
        self._stores = list(map(self._watch, found))
        for each in self._stores:
            if not each.await_probe(self._interval):
                self._lose(each)
        if found or self.libvirt:
            self._start(self._publish, "publish its storage", reason="storage_publish")
            self._start(self._judge, "judge its storage", reason="storage")

    def stop(self) -> None:
        self._stopped = True
        for loop in (*self._loops.values(), *(each.loop for each in self._stores)):
            loop.stop()

    def reset(self) -> None:
        """Forget the slow disks, and the lost stores that no guest uses."""
        self.latency.reset()
        self._reset = True

    def require_file_system(self) -> None:
        """Raise Unreachable unless Nova's periodic report can read instances_path.

        Under eventlet, a report that hangs in the kernel would stop every thread.
        """
        for each in self._stores if threads.green() and self._manager.engaged else ():
            mounted = type(each.probe) is probes.FileSystemProbe
            if mounted and not each.await_probe(self._interval):
                raise Unreachable(f"store {each.probe.name} does not answer")

    def examine(self) -> float:
        """Read the guests, and resume those that may go on."""
        assert self.libvirt is not None
        guests, stores, now = self.libvirt.guests(), self._stores, clock.monotonic()
        failing = [
            each
            for each in stores
            if each.informative and each.failing_for(now) >= self._interval / 2
        ]
        histories = self._examiner.examine(guests, failing)
        self._examination = _Examination(
            clock.monotonic(), clock.now(), guests, histories
        )
        self._resumer.run(guests, stores)
        return self._interval / 2

    def _stores_of(self, server: str) -> list[WatchedStore]:
        """Return the host's own stores, and the clusters that may hold its volumes."""
        stores = self._stores
        if not (self.libvirt and any(each.for_volumes for each in stores)):
            return stores
        guest = self._examination.guests.get(server) or self.libvirt.defined(server)
        return [s for s in stores if not (guest and s.for_volumes) or _uses(guest, s)]

    def _own_probes(
        self, options: cfg.ConfigOpts, last: StorageReport
    ) -> Iterator[probes.Probe]:
        libvirt, disks = options.libvirt, self._settings.disks
        folder = Path(options.instances_path)
        if libvirt.images_type == "rbd":
            pool = ceph.Pool(
                libvirt.images_rbd_pool, libvirt.images_rbd_ceph_conf, libvirt.rbd_user
            )
            yield probes.PoolProbe(
                lambda: disks.name or f"rbd:{pool.name}", pool, self._interval / 2
            )
        in_files = libvirt.images_type not in ("rbd", "lvm")
        given = (options.uniserver.disk_store or "").lower()
        if probes.is_network_mount(folder):
            self._mounted = (in_files and disks.name) or str(folder)
            yield probes.FileSystemProbe(self._mounted, folder)
        elif last.mounted and in_files and given != disk_store.LOCAL:
            # Nova would put new disks into the empty folder under the mount point.
            self._mounted = last.mounted
            yield probes.MissingMount(self._mounted, folder)

    def _watch(self, probe: probes.Probe) -> WatchedStore:
        store = WatchedStore(probe, self._host, self._interval)
        if not self._stopped:
            store.loop.start()
        return store

    def _start(
        self, job: Callable[[], float | None], words: str, *, reason: str
    ) -> None:
        outage = Outage(self._executor.who, words, reason=reason, host=self._host)
        loop = self._loops[reason] = Loop(
            f"uniserver-{reason}", job, outage, self._interval
        )
        loop.start()

    def _judge(self) -> float:
        now, interval, seen = clock.monotonic(), self._interval, self._examination
        before = self.status()
        self._follow_clusters(seen.guests, now)
        # An examination that hangs is no evidence.
        histories = seen.histories if now - seen.ended < LOST_AFTER * interval else {}
        for each in self._stores:
            failing = each.failing_for(now) >= LOST_AFTER * interval
            if each.loss and each.answered > each.lost_after:
                self._regain(each)
            elif failing and each.for_volumes:
                users = [h for s, h in histories.items() if _uses(seen.guests[s], each)]
                lost = storage.volumes_lost(
                    bool(each.loss), users, seen.ended, interval
                )
                (self._lose if lost else self._regain)(each)
                began = now - each.failing_for(now)
                each.outdated |= storage.monitors_replaced(users, began, interval)
            elif failing:
                self._lose(each)
        self._verdict = storage.judge_guests(histories.values(), seen.ended, interval)
        if self.status() != before:
            self._loops["storage_publish"].wake()
            # That loop also updates the tracker's copy, once it gets the lock.
            self._manager.wake("publish")
        return interval / 2

    def _follow_clusters(self, guests: Mapping[str, Guest], now: float) -> None:
        """Watch the cluster of each volume, and drop the stores that are out of use."""
        stores, (reset, self._reset) = list(self._stores), (self._reset, False)
        disks = (disk for guest in guests.values() for disk in guest.disks)
        for disk in {(d.pool, d.monitors): d for d in disks if d.monitors}.values():
            if holder := next((s for s in stores if s.probe.holds(disk)), None):
                holder.used = now
            else:
                probe = probes.MonitorProbe(disk.monitors, self._interval)
                stores.append(self._watch(probe))
        for each in list(stores):
            unused = now - each.used if each.for_volumes else 0
            missing = isinstance(each.probe, probes.MissingMount)
            if each.loss:
                drop = reset and (missing or unused > 0)
            else:
                drop = unused > _UNUSED_TIME or (unused > 0 and bool(each.cause))
            if drop:
                stores.remove(each)
                each.loop.stop()
                self._regain(each, "stops watching")
                self._mounted = "" if missing else self._mounted
        self._stores = stores

    def _lose(self, store: WatchedStore) -> None:
        if not store.loss:
            name, cause = store.probe.name, store.cause or "a probe gets no answer"
            store.lost_after, store.loss = (
                store.answered,
                LostStore(name, clock.now(), cause),
            )
            text = f"has lost store {name}: {cause}"
            self._executor.report(
                Kind.STORAGE_LOST, text, reason="store_lost", store=name
            )

    def _regain(self, store: WatchedStore, verb: str = "has regained") -> None:
        if store.loss:
            name, store.loss = store.loss.name, None
            text = f"{verb} store {name}"
            self._executor.report(Kind.RECOVERED, text, reason="store_lost", store=name)

    def _publish(self) -> float | None:
        """Publish a loss repeatedly, to show that it is current, and its end once."""
        path, report = self.status()
        if report.lost or self._published_loss:
            self._published_loss = True
            publication.publish_storage(self._manager, path, report)
            self._published_loss = bool(report.lost)
        return LOST_AFTER * self._interval if report.lost else None


def open_libvirt(driver: Any) -> "LibvirtDisks | None":
    """Return the reader of the guests' disks, if the driver is libvirt's."""
    if not compute.runs_qemu(driver):
        return None
    # It imports libvirt, which is absent beside other drivers.
    from nova_uniserver.compat.libvirt_disks import LibvirtDisks

    return LibvirtDisks(driver._host)


def _uses(guest: Guest, store: WatchedStore) -> bool:
    return any(map(store.probe.holds, guest.disks))
