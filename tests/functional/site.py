"""The embedded cloud, with the shorthand that the tests share."""

import contextlib
import itertools
import types
from unittest import mock

from nova import context, objects
from nova.compute import power_state
from oslo_messaging._drivers import impl_fake

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compat import abilities
from nova_uniserver.demo.client import HOST, TASK
from nova_uniserver.demo.cloud import Cloud, merged
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.scheduling.eviction_plan import total
from nova_uniserver.recovery.moves.drains import Drains
from nova_uniserver.reporting.events import Kind
from tests.functional.endpoints import FaultyEndpoints
from tests.functional.machine import Machine

UNCORRECTED = ErrorCount(Component.MEMORY, Severity.UNCORRECTED, 1)
#: Ocata's API is so slow that polls at the usual pace would starve Nova's services.
SLOW_POLLS = {
    "uniserver": {"poll_interval": 0.2, "fleet_cache_time": 2},
    "uniserver_drain": {"retry_interval": 2},
    "uniserver_fencing": {"watch_interval": 2},
    "uniserver_recovery": {"interval": 1.5},
}


class Site(Cloud):
    def __init__(self, options=None, cells=1):
        pace = {} if abilities.CLAIMS else SLOW_POLLS
        super().__init__(merged(pace, options or {}), cells)
        self.endpoints = FaultyEndpoints()

    def __enter__(self):
        super().__enter__()
        send = impl_fake.FakeDriver._send

        def send_when_up(*args, **kwargs):
            self.endpoints.queue_up.wait()
            return send(*args, **kwargs)

        self._nova.patch(impl_fake.FakeDriver, "_send", send_when_up)
        return self

    def _let_work_finish(self):
        self.endpoints.down.clear()
        self.endpoints.queue_up.set()
        for name in self._services:
            self.machines[name].calm_down()
        super()._let_work_finish()

    def add(self, name, options=None, vcpus=8, cell="cell1", **more):
        return self.start(Machine(name, vcpus, cell), options, **more)

    def start_drains(self, options=None):
        """Start a recovery service that has no fence devices."""
        unfenced = {"uniserver_fencing": {"devices_file": None}}
        self.recovery = self.start_recovery(merged(unfenced, options or {}))
        return self.recovery

    def await_rounds(self, rounds=4):
        """Wait until the recovery service has planned its drains this many times."""
        seen, observe = [], Drains._follow_states

        def counted(drains, now):
            seen.append(drains)
            return observe(drains, now)

        with mock.patch.object(Drains, "_follow_states", counted):
            wait_until(lambda: len(seen) > rounds, "rounds of the drains")

    def add_worker(self):
        """A second scheduler. The two share no memory, and take requests in turn."""
        workers = itertools.cycle(
            [self.scheduler.preemptor, type(self.scheduler)().preemptor]
        )
        self.scheduler.preemptor = types.SimpleNamespace(
            place=lambda *args: next(workers).place(*args)
        )

    def ask_each_worker(self, flavor):
        return [self.admin.request("newcomer", flavor) for _ in range(2)]

    def await_hold_reads(self, looks):
        seen, claim = [], PlacementApi.claim

        def counted(api, consumer):
            seen.append(marks.is_hold_id(consumer))
            return claim(api, consumer)

        with mock.patch.object(PlacementApi, "claim", counted):
            wait_until(lambda: sum(seen) >= looks, "somebody to look at a hold")

    def restart(self, name, options=None, *, cleanly=True, reboot=False):
        machine = self.machines[name]
        self.stop(machine, cleanly=cleanly)
        if reboot:
            machine.boot()
        self.start(machine, options)

    def _request(self, priority, vcpus=1, name="server", extra_specs=None, **more):
        flavor = self.admin.flavor(priority, vcpus, extra_specs=extra_specs)
        return self.admin.request(name, flavor, **more)

    def try_boot(self, *args, **more):
        asked = self._request(*args, **more)

        def ended():
            # Nova writes the fault after the state.
            found = self.admin.await_idle(asked)
            return (found["status"] != "ERROR" or "fault" in found) and found

        return wait_until(ended, "the boot's fault")

    def boot(self, *args, **more):
        asked = self._request(*args, **more)
        # A look at the machines costs nothing, and each look at the API slows the boot.
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: self.running_on(asked), "its guest", timeout=10)
        server = self.admin.await_idle(asked)
        # Only Nova's log says why a host has failed a build.
        assert server["status"] == "ACTIVE", (
            f"{server.get('fault')}\n{self._nova.stdlog.logger.output}"
        )
        return server["id"]

    def group(self, policy):
        return self.admin.group(policy)

    def host(self, server):
        return self.admin.server(server)[HOST]

    def running_on(self, server):
        return [name for name, each in self.machines.items() if server in each.guests]

    def consumers(self):
        """Each host's consumers, as the scheduler finds them."""
        api = PlacementApi(self.admin.access)
        api.route = self.scheduler.keeping_holds(api.route, marks)
        hosts = api.providers("COMPUTE_NODE")
        return {name: api.consumers(uuid) for uuid, name in hosts.items()}

    def used_vcpus(self):
        """What is allocated, on the hosts where that is anything."""
        used = {name: total(each.values()) for name, each in self.consumers().items()}
        return {name: each["VCPU"] for name, each in used.items() if "VCPU" in each}

    def allocations(self):
        return {name: set(consumers) for name, consumers in self.consumers().items()}

    def await_true_allocations(self):
        """Each server has its allocation on its host, and there is no other."""

        def wanted():
            servers = self.admin.servers()
            return {
                name: {each["id"] for each in servers if each[HOST] == name}
                for name in self.machines
            }

        with contextlib.suppress(TimeoutError):
            wait_until(lambda: self.allocations() == wanted(), "placement", 30)
        assert self.allocations() == wanted(), (self.allocations(), self.story())

    def fill(self, host, *priorities, vcpus=2):
        return [self.boot(each, vcpus, host=host) for each in priorities]

    def status(self, server):
        return self.admin.server(server)["status"]

    def await_server(self, server, status):
        def look():
            found = self.admin.server(server)
            return found["status"] == status and not found[TASK]

        try:
            wait_until(look, f"server {server} to be {status}")
        except TimeoutError as error:
            found = self.status(server), self.actions(server)
            raise TimeoutError(f"{error}, but it has {found}\n{self.story()}") from None

    def actions(self, server):
        """Oldest first."""
        found = self.admin.call("GET", f"/servers/{server}/os-instance-actions")
        return [each["action"] for each in reversed(found["instanceActions"])]

    def evicted(self):
        """The servers that anybody has tried to shelve."""
        servers = (each["id"] for each in self.admin.servers())
        return {server for server in servers if "shelve" in self.actions(server)}

    def refuses(self, *args, **more):
        server = self.try_boot(*args, **more)
        return (
            server["status"] == "ERROR"
            and "No valid host" in server["fault"]["message"]
        )

    def delete(self, server):
        self.admin.call("DELETE", f"/servers/{server}")
        wait_until(
            lambda: server not in {each["id"] for each in self.admin.servers()},
            f"server {server} to go",
        )

    def runs(self, server):
        guests = (each.guests.get(server) for each in self.machines.values())
        return [guest.state for guest in guests if guest] == [power_state.RUNNING]

    def migrations(self, server=None):
        """Oldest first."""
        query = f"?instance_uuid={server}" if server else ""
        found = self.admin.call("GET", f"/os-migrations{query}")["migrations"]
        return sorted(found, key=lambda each: each["id"])

    def statuses(self, server):
        return [each["status"] for each in self.migrations(server)]

    def live_migrate(self, server, host=None):
        self.admin.act(
            server, "os-migrateLive", {"host": host, "block_migration": "auto"}
        )

    def set_service(self, host, **changes):
        (found,) = self.admin.call(
            "GET", f"/os-services?host={host}&binary=nova-compute"
        )["services"]
        self.admin.call("PUT", f"/os-services/{found['id']}", changes)

    def make_unreliable(self, *names):
        for name in names:
            self.machines[name].suffer(UNCORRECTED)
        for name in names:
            self.await_state(name, "unreliable")

    def make_unavailable(self, name):
        """An uncorrected error, and another two hours later."""
        machine = self.machines[name]
        machine.suffer(UNCORRECTED)
        self.await_polls(name)
        clock = machine.clock
        machine.clock = lambda: clock() + 7200
        self.await_polls(name)
        machine.suffer(UNCORRECTED)
        self.await_state(name, "unavailable")

    def stats(self, name):
        """What the scheduler's filters see of a host."""
        admin = context.get_admin_context()
        return objects.ComputeNode.get_by_host_and_nodename(admin, name, name).stats

    def await_state(self, name, state):
        wait_until(
            lambda: self.stats(name)["uniserver_state"] == state,
            f"{name} to be {state}",
        )

    def await_polls(self, name, polls=3):
        machine = self.machines[name]
        goal = machine.polls + polls
        wait_until(lambda: machine.polls >= goal, f"{name} to poll")

    def await_status(self, server, status):
        wait_until(lambda: status in self.statuses(server), f"a {status} migration")

    def await_move(self, server, source="a"):
        """Returns the new host, where alone the server runs."""
        self.await_event(Kind.MIGRATED, server=server, host=source)
        host = self.admin.await_idle(server)[HOST]
        wait_until(lambda: self.running_on(server) == [host], "one copy to be left")
        assert host != source
        return host

    def events_of(self, kind, saying="", **about):
        return [
            event
            for event in self.events
            if event.kind is kind
            and saying in event.sentence
            and all(getattr(event, key) == value for key, value in about.items())
        ]

    def story(self):
        return "\n".join(f"{each.kind}: {each.sentence}" for each in self.events)

    def await_event(self, kind, saying="", **about):
        try:
            return wait_until(lambda: self.events_of(kind, saying, **about), kind)[0]
        except TimeoutError:
            told = self.story()
            raise AssertionError(f"no {kind} {saying!r} {about} in:\n{told}") from None
