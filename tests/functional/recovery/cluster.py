"""The embedded cloud, with the shorthand for hosts that die."""

import contextlib
import threading
from unittest import mock

from nova import context, objects

from nova_uniserver.cli import fleet
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.demo.client import HOST, TASK
from nova_uniserver.demo.cloud import WATCHFUL, merged
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests import command
from tests.functional.site import Site

# So that Nova, which the commands call, also sees a silent host as down soon.
SOON_DOWN = {"DEFAULT": {"service_down_time": 6}}
PATIENCE = 150


class Cluster(Site):
    def __init__(self, options):
        super().__init__(merged(WATCHFUL, options or {}))
        self._booting = []

    def __exit__(self, *_):
        for machine, thread in self._booting:
            machine.manager.rejoin.abandoned.set()
            thread.join()
        super().__exit__()

    def watch(self, options=None, trusted=None):
        """Start a recovery service, and wait until it knows heartbeats and devices."""
        self.recovery = self.start_recovery(options)
        wait_until(
            lambda: all(map(self.recovery.heartbeat_monitor.beating, self._services)),
            "the recovery service to see the heartbeats",
        )
        self.await_trust(list(self._services) if trusted is None else trusted)
        return self.recovery

    def silence(self, *names):
        """Stop these hosts' heartbeats at one moment.

        Stopping a service on eventlet takes seconds.
        """
        for name in names:
            self._services[name].tg.stop_timers()

    def die(self, *names, cut=False):
        self.silence(*names)
        for name in names:
            (self.cut if cut else self.crash)(self.machines[name])

    def power_on(self, name):
        """Begin to boot a host. One that is forced down does not finish starting."""
        machine = self.machines[name]
        machine.boot()
        before = machine.manager

        def start():
            with contextlib.suppress(SystemExit):
                self.start(machine)

        thread = threading.Thread(target=start)
        self._booting.append((machine, thread))
        thread.start()
        wait_until(lambda: machine.manager is not before, f"{name} to boot")
        return thread

    def await_rejoined(self, name):
        wait_until(
            lambda: name in self._services, f"{name} to finish starting", PATIENCE
        )
        wait_until(lambda: name not in self.marks().records, "its record to go")
        assert not self.service(name)["forced_down"]

    def service(self, name):
        path = f"/os-services?host={name}&binary=nova-compute"
        return self.admin.call("GET", path)["services"][0]

    def marks(self):
        return MarkStore(self.admin, "rack").read()

    def rack(self, name, *hosts):
        made = self.admin.call("POST", "/os-aggregates", {"aggregate": {"name": name}})
        path = f"/os-aggregates/{made['aggregate']['id']}/action"
        self.admin.call("POST", path, {"set_metadata": {"metadata": {"rack": name}}})
        for host in hosts:
            self.admin.call("POST", path, {"add_host": {"host": host}})

    def command(self, *words):
        """Run a command, and return its exit status with its rows or its message."""
        api = ComputeApi(self.admin.access)
        with mock.patch.object(fleet.FleetCommand, "connect", lambda *_: api):
            done = command.run(*words)
        return done.status, "".join(done.messages) or done.result

    def await_down(self, *hosts):
        wait_until(
            lambda: all(self.service(host)["state"] == "down" for host in hosts),
            "Nova to see them as down",
        )

    def order(self, *words):
        self.await_down(*(word for word in words if word in self.machines))
        status, result = self.command("host", "recover", *words)
        assert status == 0, result

    def edit(self, server, **fields):
        """Set a server's fields, as a task leaves them that its host's death ends."""
        instance = objects.Instance.get_by_uuid(context.get_admin_context(), server)
        instance.update(fields)
        instance.save()

    def copies(self, server):
        return [
            name for name, each in self.machines.items() if server in each.running()
        ]

    def fences(self):
        found = {name: each.bmc.fences for name, each in self.machines.items()}
        return {name: count for name, count in found.items() if count}

    def evacuations(self, server):
        return self.actions(server).count("evacuate")

    def await_evacuation(self, *servers, source="a"):
        """Wait until each server runs on one new host, and return the last one's."""

        def there(server):
            found = self.admin.server(server)
            idle = found["status"] == "ACTIVE" and not found[TASK]
            return idle and found[HOST] != source and found[HOST]

        for server in servers:
            try:
                host = wait_until(
                    lambda s=server: there(s), f"{server} to be evacuated", PATIENCE
                )
            except TimeoutError:
                raise AssertionError(self.story()) from None
            assert self.copies(server) == [host]
        return host

    def await_unconfirmed_copy(self, server):
        """Wait until it is stranded because a host that no probe reaches may run it."""
        codes = ("awaiting_guest_list", "copy_not_ruled_out")
        wait_until(
            lambda: any(
                self.events_of(Kind.STRANDED, reason=c, server=server) for c in codes
            ),
            "an alert about a possible copy",
        )

    def await_heartbeat_polls(self, seconds=1.5):
        """Wait until the service has polled the heartbeats for this long."""
        heartbeat_monitor = self.recovery.heartbeat_monitor
        # There is no snapshot while the last poll is stale.
        goal = wait_until(lambda: heartbeat_monitor.snapshot, "a poll").taken + seconds
        wait_until(
            lambda: (now := heartbeat_monitor.snapshot) and now.taken > goal,
            "more polls",
        )

    def await_silence(self, *names):
        wait_until(
            lambda: all(map(self.recovery.heartbeat_monitor.silent, names)), "silence"
        )
        self.await_heartbeat_polls()

    def assert_untouched(self, *servers):
        assert not self.fences(), self.story()
        assert not any(self.service(name)["forced_down"] for name in self.machines)
        assert not any(map(self.evacuations, servers))
