"""What the tests share: flavors, servers, and hosts that can be made to fail."""

import shlex
import subprocess
from collections.abc import Callable
from typing import Any

from tempest import config
from tempest.api.compute import base
from tempest.common import waiters
from tempest.lib.common.utils import test_utils

CONF = config.CONF

EXTRA_SPEC = "uniserver:priority"
HIGHEST, LOWEST = 3, 0
_PREFIX = "CUSTOM_UNISERVER_"


class UniServerTest(base.BaseV2ComputeAdminTest):
    # The first at which Nova validates extra specs.
    min_microversion = "2.86"
    placement_min_microversion = "1.28"

    @classmethod
    def skip_checks(cls) -> None:
        super().skip_checks()
        if not CONF.service_available.uniserver:
            raise cls.skipException("[service_available] uniserver is not set")

    def flavor(self, priority: int | None, trait: str | None = None) -> str:
        """Create a private copy of the configured flavor, and return its id."""
        client = self.admin_flavors_client
        model = client.show_flavor(self.flavor_ref)["flavor"]
        sizes = {size: model[size] for size in ("ram", "vcpus", "disk")}
        flavor: str = self.create_flavor(**sizes, is_public="False")["id"]
        client.add_flavor_access(flavor, self.admin_servers_client.tenant_id)
        specs = dict(model["extra_specs"])
        specs.pop(EXTRA_SPEC, None)
        if priority is not None:
            specs[EXTRA_SPEC] = str(priority)
        if trait:
            specs[f"trait:{trait}"] = "required"
        if specs:
            client.set_flavor_extra_spec(flavor, **specs)
        return flavor

    def boot(
        self,
        priority: int,
        status: str = "ACTIVE",
        trait: str | None = None,
        **more: Any,
    ) -> str:
        """Boot a server as the admin, who alone may name a host, and return its id."""
        client, flavor = self.admin_servers_client, self.flavor(priority, trait)
        server: str = self.create_test_server(
            clients=self.os_admin, flavor=flavor, networks="none", **more
        )["id"]
        self.addCleanup(
            waiters.wait_for_server_termination, client, server, ignore_error=True
        )
        self.addCleanup(
            test_utils.call_and_ignore_notfound_exc, client.delete_server, server
        )
        self.await_status(server, status)
        return server

    def server(self, server: str) -> dict[str, Any]:
        return dict(self.admin_servers_client.show_server(server)["server"])

    def await_status(self, server: str, status: str) -> None:
        waiters.wait_for_server_status(
            self.admin_servers_client, server, status, raise_on_error=status != "ERROR"
        )

    def wait(self, condition: Callable[[], object], what: str) -> None:
        held = test_utils.call_until_true(
            condition, self.build_timeout, self.build_interval
        )
        self.assertTrue(held, f"waited {self.build_timeout} s in vain for {what}")

    def marks(self) -> dict[str, set[str]]:
        """Return our traits, without their prefix, of each usable host."""
        traits = self.os_admin.resource_providers_client.list_resource_provider_traits
        return {
            host: {
                trait.removeprefix(_PREFIX)
                for trait in traits(provider)["traits"]
                if trait.startswith(_PREFIX)
            }
            for host, provider in self.providers().items()
        }

    def providers(self) -> dict[str, str]:
        """Return the resource provider of each host that is up and enabled."""
        found = self.os_admin.hypervisor_client.list_hypervisors(detail=True)
        return {
            each["service"]["host"]: each["id"]
            for each in found["hypervisors"]
            if (each["state"], each["status"]) == ("up", "enabled")
        }


class FailingHostTest(UniServerTest):
    """Makes one host Unreliable, so it must not run beside other tests."""

    commands: tuple[str, ...] = ("inject_command", "repair_command")

    @classmethod
    def skip_checks(cls) -> None:
        super().skip_checks()
        for option in cls.commands:
            if not CONF.uniserver[option]:
                raise cls.skipException(f"[uniserver] {option} is not set")

    def setUp(self) -> None:
        super().setUp()
        marks = self.marks()
        sound = [
            host
            for host, traits in sorted(marks.items())
            if not traits & {"UNRELIABLE", "UNAVAILABLE"}
        ]
        ours = [h for h in sound if marks[h] & {"RELIABLE", "DRY_RUN"} == {"RELIABLE"}]
        if not ours:
            self.skipTest("no host is Reliable and out of its dry run")
        if len(sound) - 1 < len(marks) / 2:
            self.skipTest("half of the hosts must stay Reliable when one more fails")
        # Other people's servers are drained too, so spare as many as possible.
        self.host = min(ours, key=self.count_servers)
        self.others = [host for host in sound if host != self.host]

    def make_unreliable(self) -> None:
        self.addCleanup(self.change_host, CONF.uniserver.repair_command, "RELIABLE")
        self.change_host(CONF.uniserver.inject_command, "UNRELIABLE")

    def run_command(self, line: str) -> None:
        words = [word.replace("{host}", self.host) for word in shlex.split(line)]
        done = subprocess.run(
            words, capture_output=True, text=True, timeout=self.build_timeout
        )
        self.assertEqual(0, done.returncode, f"{shlex.join(words)}: {done.stderr}")

    def change_host(self, line: str, state: str) -> None:
        self.run_command(line)
        self.wait(
            lambda: state in self.marks().get(self.host, ()),
            f"{self.host} to be {state.title()}",
        )

    def count_servers(self, host: str) -> int:
        found = self.admin_servers_client.list_servers(all_tenants=True, host=host)
        return len(found["servers"])
