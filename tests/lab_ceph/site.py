"""The running Ceph lab, with the shorthand that its tests share."""

import contextlib
import functools
import time
from concurrent import futures

from keystoneauth1.exceptions import NotFound

from tests.lab.site import Site
from tools.labcloud.ceph_profile import ceph, network
from tools.labcloud.ceph_profile.servers import Kind, Servers
from tools.labcloud.client import HOST, TASK
from tools.labcloud.control import in_parallel
from tools.labcloud.plan import LabError
from tools.labcloud.waiting import until

#: The services on the control node that make up each of the three.
PARTS = {"cinder": ["cinder"], "neutron": ["neutron"], "ceph": ["ceph-osd", "ceph-mon"]}


class CephSite(Site):
    def __init__(self, plan, consoles):
        super().__init__(plan)
        self.checks, self.consoles, self.ceph = Servers(plan), consoles, ceph.Cluster()
        self.watched = set()
        self._disabled = set()
        self.choose_source("host1")

    def choose_source(self, name):
        """Make this host the source. The next two are the destination and the spare."""
        names = list(self.hosts)
        at = names.index(name)
        self.source, self.destination, self.spare = (
            self.hosts[each] for each in names[at:] + names[:at]
        )

    def adopt(self, servers):
        """Take over the servers of an earlier test, if they are sound and together."""
        if not servers or any(self.faults(each) for each in servers):
            return False
        hosts = {self.server(each.id)[HOST] for each in servers}
        self.choose_source(min(hosts))
        self.watched.update(each.id for each in servers)
        return len(hosts) == 1

    def boot_one(self, kind, priority, *, keep=False, **more):
        more.setdefault("host", self.source.name)
        server = self.checks.boot(kind, f"priority-{priority}", **more)
        self.watched.add(server.id)
        if not keep:
            self._servers.append(server.id)
        self.await_sound([server])
        return server

    def boot_each_kind(self, priority, **more):
        boot = functools.partial(self.boot_one, priority=priority, **more)
        with futures.ThreadPoolExecutor() as pool:
            return list(pool.map(boot, Kind))

    def request(self, flavor):
        """Ask for a server without a port or a volume."""
        self._servers.append(self.admin.boot(flavor, self._image))
        return self._servers[-1]

    def delete(self, servers):
        for each in servers:
            with contextlib.suppress(NotFound):
                self.compute("DELETE", f"/servers/{each.id}")

    def disable(self, host):
        self._disabled.add(host.name)
        self.admin.set_service(host.name, status="disabled")

    def enable(self, host):
        self.admin.set_service(host.name, status="enabled")

    def drain(self):
        """Make the source Unreliable, with one host to go to."""
        self.disable(self.spare)
        self.use(self.source.name).inject()

    def kill(self, host):
        """Cut its power. Its BMC reads off, so the fence does not wait for silence."""
        self.use(host.name).kill()

    def revive(self, host):
        host.boot()
        host.start_service()
        until(lambda: not self.admin.service(host.name)["forced_down"], "its release")

    @contextlib.contextmanager
    def outage(self, part, at_least=0):
        end = time.monotonic() + at_least
        for service in PARTS[part]:
            self.control.stop(service, cleanly=False)
        try:
            yield
            until(lambda: time.monotonic() > end, "the outage to be over")
        finally:
            for service in PARTS[part]:
                self.control.start(service)
            self.ceph.await_service()

    @contextlib.contextmanager
    def frozen(self, host, service):
        host.signal(service, "STOP")
        try:
            yield
        finally:
            if host.service_pid(service):
                host.signal(service, "CONT")

    def ports_held(self, host):
        """Freeze the host's network agent, so that no network-vif-plugged comes."""
        return self.frozen(host, network.AGENT)

    def await_plugs(self, host, servers):
        def plugged():
            ports = host.output(["ovs-vsctl", "list-ports", "br-int"])
            # A host that has died may still have the ports of an earlier migration.
            return all(
                each.port[:11] in ports and self.last_status(each) == "preparing"
                for each in servers
            )

        until(plugged, f"the ports to be plugged on {host.name}")

    def last_status(self, server):
        """The status of the server's newest migration, if it has one."""
        return next((each["status"] for each in self.migrations(server.id)[-1:]), None)

    def migration_counts(self, servers):
        return {each.id: len(self.migrations(each.id)) for each in servers}

    def await_failed_moves(self, servers, earlier):
        """Each has a failed migration beyond those that `migration_counts` gave."""

        def has_failed(server):
            new = self.migrations(server.id)[earlier[server.id] :]
            return {each["status"] for each in new} & {"error", "failed", "cancelled"}

        until(lambda: all(map(has_failed, servers)), "each move to fail", timeout=420)

    def boots(self, server):
        """How many boots of the guest have written a record."""
        return len({each.boot for each in self.consoles.acknowledged(server.id)})

    def faults(self, server, host=None):
        """What is wrong with a server that should run, on `host` if one is given."""
        found = self.server(server.id)
        state = (found["status"], found[TASK], found[HOST])
        if state != ("ACTIVE", None, host.name if host else found[HOST]):
            return [f"{server.id} is {state}"]
        if (running := self.running_on(server.id)) != [found[HOST]]:
            return [f"{server.id} runs on {running}"]
        holders = [name for name in self.hosts if server.id in self.consumers(name)]
        if holders != running:
            return [f"{server.id} has allocations on {holders}"]
        if not self.checks.answers(server):
            return [f"{server.id} does not answer"]
        return self.checks.leaks(server)

    def await_sound(self, servers, host=None, timeout=300):
        """Each answers on its address, goes on writing, and has lost no record."""
        for server in servers:
            try:
                until(lambda s=server: not self.faults(s, host), "it", timeout, pause=1)
            except LabError:
                faults = self.faults(server, host)
                assert not faults, faults
        before = {each.id: self.consoles.acknowledged(each.id) for each in servers}

        def written(server):
            new = self.consoles.acknowledged(server.id) - before[server.id]
            return {record.disk for record in new} == server.disks

        for server in servers:
            until(lambda s=server: written(s), f"{server.id} to write")
            assert "write-error" not in self.consoles.text(server.id)
            acknowledged = self.consoles.acknowledged(server.id)
            assert not self.checks.lost_records(server, acknowledged)

    def tidy_up(self):
        in_parallel(
            *(lambda n=name: self.enable(self.hosts[n]) for name in self._disabled)
        )
        # A dead host's servers can be deleted only once it is back.
        for host in self.hosts.values():
            if not host.on:
                self.revive(host)
        super().tidy_up()
