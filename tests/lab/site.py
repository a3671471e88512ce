"""The running lab, with the shorthand that its tests share."""

import contextlib
import time
import uuid

from keystoneauth1.exceptions import NotFound

from tools.labcloud import configs, guest, population
from tools.labcloud.client import HOST, Client
from tools.labcloud.control import RECOVERY, Control, in_parallel
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.waiting import until

PREFIX = "CUSTOM_UNISERVER_"


def _sentences(log, kind):
    parts = (line.partition(f" {kind}: ") for line in log.splitlines())
    return [text for head, _, text in parts if head.endswith(("EVENT", "ALERT"))]


class Site:
    def __init__(self, plan):
        self.plan, self.admin, self.control = plan, Client(plan), Control(plan)
        self.hosts = {name: Host(plan, name) for name in plan.hosts}
        self.server, self.await_idle = self.admin.server, self.admin.await_idle
        self._image = population.image_ids(self.admin)[0]
        self._servers = []
        #: The consumer that takes up a host's memory.
        self._fillers = {}
        #: The hosts to set up afresh after the test, and whether that takes a reboot.
        self._used = {}
        self._log_starts = {
            name: len(host.log(SERVICE).read_text())
            for name, host in self.hosts.items()
        }
        self._recovery_starts = {
            name: len(self.control.log(name).read_text()) for name in RECOVERY
        }
        self._recovery_configured = False

    def use(self, name, *, reboot=False):
        self._used[name] = reboot or self._used.get(name, False)
        return self.hosts[name]

    def restart(self, name, options=None, *, stock=False):
        host = self.use(name)
        host.stop(SERVICE, cleanly=False)
        host.configure(options or {})
        host.start_service(stock=stock)

    def restart_recovery(self, options):
        """Give the recovery services these options until the end of the test."""
        self._recovery_configured = bool(options)
        self.control.stop_recovery()
        self.control.configure_recovery(options)
        self.control.start_recovery()

    def await_settled(self):
        """Wait until no restart or outage before this call holds a fence back."""
        settled = time.monotonic() + configs.SETTLE_TIME
        until(lambda: time.monotonic() > settled, "settle_time to pass")

    def compute(self, method, path, body=None):
        return self.admin.call("compute", method, path, body)

    def act(self, server, action, arguments=None):
        return self.compute("POST", f"/servers/{server}/action", {action: arguments})

    def boot(self, *priorities, client=None, **more):
        """Returns the servers once their guests count."""
        boot = (client or self.admin).boot
        servers = [boot(f"priority-{each}", self._image, **more) for each in priorities]
        self._servers += servers
        for server in servers:
            assert self.await_idle(server)["status"] == "ACTIVE"
            until(lambda s=server: self.console(s), "the guest to count")
        return servers

    def console(self, server):
        return guest.lines(self.act(server, "os-getConsoleOutput", {})["output"])

    def running_on(self, server):
        return [
            name
            for name, host in self.hosts.items()
            if host.on and server in host.guests()
        ]

    def migrations(self, server):
        found = self.compute("GET", f"/os-migrations?instance_uuid={server}")
        return sorted(found["migrations"], key=lambda each: each["id"])

    def consumers(self, name):
        return set(self.admin.allocations(name))

    def fill(self, name):
        """Allocate all the memory that a host has left."""
        provider = self.admin.provider(name)
        path = f"/resource_providers/{provider}/inventories/MEMORY_MB"
        memory = self.admin.call("placement", "GET", path)
        used = sum(each["MEMORY_MB"] for each in self.admin.allocations(name).values())
        left = {"MEMORY_MB": memory["total"] - memory["reserved"] - used}
        body = {
            "allocations": {provider: {"resources": left}},
            "project_id": "filler",
            "user_id": "filler",
            "consumer_generation": None,
        }
        consumer = str(uuid.uuid4())
        self.admin.call("placement", "PUT", f"/allocations/{consumer}", body)
        self._fillers[name] = consumer

    def free(self, name):
        self.admin.call(
            "placement", "DELETE", f"/allocations/{self._fillers.pop(name)}"
        )

    def change_traits(self, name, change):
        path = f"/resource_providers/{self.admin.provider(name)}/traits"
        body = self.admin.call("placement", "GET", path)
        self.admin.call(
            "placement", "PUT", path, body | {"traits": change(body["traits"])}
        )

    def state(self, name):
        states = {"RELIABLE", "UNRELIABLE", "UNAVAILABLE"}
        (state,) = states & {t.removeprefix(PREFIX) for t in self.admin.traits(name)}
        return state.title()

    def await_state(self, name, state):
        until(lambda: self.state(name) == state, f"{name} to be {state}")

    def told(self, name, kind):
        """The sentences of this kind that the host has logged during the test."""
        log = self.hosts[name].log(SERVICE).read_text()[self._log_starts[name] :]
        return _sentences(log, kind)

    def recovery_told(self, kind):
        """The same for the recovery services."""
        return _sentences(self.recovery_log(), kind)

    def recovery_log(self):
        return "".join(
            self.control.log(name).read_text()[start:]
            for name, start in self._recovery_starts.items()
        )

    def await_rescue(self, server, source, before):
        """It has moved once, runs in one place, and has counted on since `before`."""
        until(lambda: self.server(server)[HOST] != source, f"{server} to move")
        found = self.await_idle(server)
        assert found["status"] == "ACTIVE"
        until(
            lambda: self.migrations(server)[-1]["status"] == "completed",
            "its migration to be completed",
        )
        statuses = [each["status"] for each in self.migrations(server)]
        assert statuses.count("completed") == 1
        assert self.running_on(server) == [found[HOST]]
        arrived = max([before, *self.console(server)])
        until(lambda: max(self.console(server), default=before) > arrived, "a count")
        lines = self.console(server)
        assert {line.boots for line in lines} == {before.boots}
        assert len(lines) == len(set(lines)), f"a count is repeated in {lines}"
        assert lines == sorted(lines), f"the counts are out of order in {lines}"
        return found[HOST]

    def tidy_up(self):
        for name in list(self._fillers):
            self.free(name)
        for server in self._servers:
            with contextlib.suppress(NotFound):
                self.compute("DELETE", f"/servers/{server}")
        until(lambda: not self._left_over(), "the servers to go")
        in_parallel(*(lambda name=name: self._renew(name) for name in self._used))
        if self._recovery_configured:
            self.restart_recovery({})

    def _left_over(self):
        found = self.compute("GET", "/servers?all_tenants=1")["servers"]
        return {each["id"] for each in found} & set(self._servers)

    def _renew(self, name):
        host = self.hosts[name]
        if self._used[name] or not host.on:
            host.kill()
            host.boot()
        host.stop(SERVICE, cleanly=False)
        host.forget()
        host.configure({})
        fenced = self.admin.service(name)["forced_down"]
        host.start_service()
        if fenced:
            # It rejoins as Unreliable, whatever it has forgotten.
            until(lambda: not self.admin.service(name)["forced_down"], "its release")
            self.await_state(name, "Unreliable")
            host.repair()
        self.await_state(name, "Reliable")
