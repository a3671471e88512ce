"""A drain into a full cloud."""

import re

from tempest import config
from tempest.lib import decorators

from nova_uniserver.tempest_plugin.base import HIGHEST, LOWEST, FailingHostTest
from nova_uniserver.tempest_plugin.scarcity import Scarcity

CONF = config.CONF


@decorators.serial
class FullCloudTest(FailingHostTest):
    @classmethod
    def skip_checks(cls) -> None:
        super().skip_checks()
        if not CONF.uniserver.preemption:
            raise cls.skipException("[uniserver] preemption is off")
        if not CONF.compute_feature_enabled.live_migration:
            raise cls.skipException("[compute-feature-enabled] live_migration is off")

    @decorators.idempotent_id("5c0a7c3e-2f0b-4f43-9a55-6d1e0b7a84c9")
    def test_a_drain_evicts_and_the_victim_returns(self) -> None:
        destination = next((h for h in self.others if not self.count_servers(h)), None)
        if destination is None:
            raise self.skipException("it needs a second sound host, with no servers")
        providers = self.providers()
        scarcity = Scarcity(self.os_admin.resource_providers_client)
        self.addCleanup(scarcity.undo)
        scarcity.open(providers[self.host])
        scarcity.open(providers[destination])
        high = self.boot(HIGHEST, trait=scarcity.trait, host=self.host)
        victim = self.boot(LOWEST, trait=scarcity.trait, host=destination)
        self._assert_counts(high, boots=1)
        self._assert_counts(victim, boots=1)
        scarcity.close(providers[self.host])
        scarcity.fill(providers[destination])

        self.make_unreliable()

        self.wait(lambda: self.get_host_for_server(high) == destination, "the drain")
        self.await_status(high, "ACTIVE")
        self._assert_counts(high, boots=1)
        self.assertEqual("SHELVED_OFFLOADED", self.server(victim)["status"])
        actions = self.admin_servers_client.list_instance_actions(victim)
        names = [each["action"] for each in actions["instanceActions"]]
        self.assertIn("uniserver_evict", names)

        scarcity.relieve()

        self.await_status(victim, "ACTIVE")
        self._assert_counts(victim, boots=2)

    def _assert_counts(self, server: str, boots: int) -> None:
        """The guest runs, and has found on its disk that this is that boot."""
        if CONF.uniserver.image_counts:
            before = self._console(server)[-1:]
            self.wait(lambda: self._console(server)[-1:] != before, "a new count")
            self.assertEqual(boots, int(self._console(server)[-1][0], 16))

    def _console(self, server: str) -> list[tuple[str, str]]:
        text = self.admin_servers_client.get_console_output(server)["output"]
        return re.findall(r"(?m)^(\w{4}) (\w{4})\r?\n", text)
