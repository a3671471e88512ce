"""A shared file system whose paths a test can cut, and the guests' disks on it."""

import collections
import ctypes
import itertools
import math

from nova import context
from nova.compute import power_state

from nova_uniserver.compute.storage import probes, watch
from nova_uniserver.policy.health.storage import Disk, Guest

MOUNTS = "/mnt/stores"


class SharedStorage:
    """A host that is cut off hangs in each request, as on a hard NFS mount."""

    def __init__(self, monkeypatch):
        self.cut_off, self.unmounted = set(), set()
        #: The servers that make no requests, and those that an error has paused.
        self.idle, self.paused = set(), set()
        #: By server, the disks of those that have others than one on the store.
        self.disks = {}
        self.resumed = []
        monkeypatch.setattr(watch, "open_libvirt", lambda d: Disks(self, d.machine))
        monkeypatch.setattr(
            probes, "is_network_mount", lambda path: path.name not in self.unmounted
        )
        monkeypatch.setattr(
            probes.FileSystemProbe, "_read", lambda p: self.request(p._folder.name)
        )

    def options(self, host):
        return {"DEFAULT": {"instances_path": f"{MOUNTS}/{host}"}}

    def request(self, host):
        """Hang as in the kernel, so that eventlet cannot switch to another thread."""
        while host in self.cut_off:
            ctypes.CDLL(None).usleep(20_000)

    def cut(self, *hosts):
        self.cut_off.update(hosts)

    def restore(self):
        self.cut_off.clear()


class Disks:
    """Stands in for LibvirtDisks."""

    def __init__(self, storage, machine):
        self._storage, self._machine = storage, machine
        self._counts, self._next = collections.Counter(), itertools.count(1)

    def guests(self):
        usual = (Disk("vda", file=f"{MOUNTS}/{self._machine.name}/disk"),)
        storage = self._storage
        return {
            server: Guest(storage.disks.get(server, usual), server in storage.paused)
            for server, guest in list(self._machine.guests.items())
            if guest.state != power_state.SHUTDOWN
        }

    def last_error(self, server, disk):
        return -math.inf

    def blocked(self, server):
        return 0

    def completed(self, server, disks):
        if self._machine.name not in self._storage.cut_off:
            self._counts[server] = next(self._next)
        return self._counts[server]

    def waiting(self, server, disks):
        return frozenset([] if server in self._storage.idle else [("vda", 7)])

    def resume(self, server):
        self._storage.paused.remove(server)
        self._storage.resumed.append(server)
        return True

    def pause(self, server):
        self._storage.resumed.remove(server)


def report(cluster, *hosts):
    """Run Nova's periodic report, which the embedded cloud does not do by itself."""
    for host in hosts:
        manager = cluster.machines[host].manager
        manager.update_available_resource(context.get_admin_context())
