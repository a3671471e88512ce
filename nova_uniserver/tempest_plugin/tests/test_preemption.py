"""A drain into a full cloud."""

import json
import re
import uuid
from collections.abc import Callable
from typing import Any

from tempest import config
from tempest.lib import decorators, exceptions

from nova_uniserver.tempest_plugin.base import HIGHEST, LOWEST, FailingHostTest

CONF = config.CONF
_TRIES = 10


class CapacityLimit:
    """Makes the cloud full for one test's servers, and for nobody else's.

    A trait confines these servers to a host, whose memory is then allocated.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self.trait = f"CUSTOM_TEMPEST_{uuid.uuid4().hex.upper()}"
        self._allowed: set[str] = set()
        self._consumers: list[str] = []

    def allow(self, provider: str) -> None:
        self._client.put(f"/traits/{self.trait}", "")
        self._allowed.add(provider)
        self._change_traits(provider, lambda traits: traits | {self.trait})

    def forbid(self, provider: str) -> None:
        self._change_traits(provider, lambda traits: traits - {self.trait})

    def fill(self, provider: str) -> None:
        path = f"/resource_providers/{provider}"
        memory = self._get(f"{path}/inventories/MEMORY_MB")
        capacity = (memory["total"] - memory["reserved"]) * memory["allocation_ratio"]
        free = int(capacity) - self._get(f"{path}/usages")["usages"]["MEMORY_MB"]
        while free > 0:
            piece, consumer = min(free, memory["max_unit"]), str(uuid.uuid4())
            claim = {
                "allocations": {provider: {"resources": {"MEMORY_MB": piece}}},
                "project_id": self._client.tenant_id,
                "user_id": self._client.user_id,
                "consumer_generation": None,
            }
            self._client.put(f"/allocations/{consumer}", json.dumps(claim))
            self._consumers.append(consumer)
            free -= piece

    def free(self) -> None:
        while self._consumers:
            self._client.delete(f"/allocations/{self._consumers.pop()}")

    def undo(self) -> None:
        self.free()
        for provider in self._allowed:
            self.forbid(provider)
        if self._allowed:
            self._client.delete(f"/traits/{self.trait}")

    def _get(self, path: str) -> Any:
        return json.loads(self._client.get(path)[1])

    def _change_traits(
        self, provider: str, change: Callable[[set[str]], set[str]]
    ) -> None:
        path = f"/resource_providers/{provider}/traits"
        for tries_left in reversed(range(_TRIES)):
            body = self._get(path)
            body["traits"] = sorted(change(set(body["traits"])))
            try:
                self._client.put(path, json.dumps(body))
            except exceptions.Conflict:
                if not tries_left:
                    raise
            else:
                return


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
        limit = CapacityLimit(self.os_admin.resource_providers_client)
        self.addCleanup(limit.undo)
        limit.allow(providers[self.host])
        limit.allow(providers[destination])
        high = self.boot(HIGHEST, trait=limit.trait, host=self.host)
        victim = self.boot(LOWEST, trait=limit.trait, host=destination)
        self._assert_counts(high, boots=1)
        self._assert_counts(victim, boots=1)
        limit.forbid(providers[self.host])
        limit.fill(providers[destination])

        self.make_unreliable()

        self.wait(lambda: self.get_host_for_server(high) == destination, "the drain")
        self.await_status(high, "ACTIVE")
        self._assert_counts(high, boots=1)
        self.assertEqual("SHELVED_OFFLOADED", self.server(victim)["status"])
        actions = self.admin_servers_client.list_instance_actions(victim)
        names = [each["action"] for each in actions["instanceActions"]]
        self.assertIn("uniserver_evict", names)

        limit.free()

        self.await_status(victim, "ACTIVE")
        self._assert_counts(victim, boots=2)

    def _assert_counts(self, server: str, boots: int) -> None:
        """Assert that the guest runs, and has counted this many boots on its disk."""
        if CONF.uniserver.image_counts:
            before = self._console(server)[-1:]
            self.wait(lambda: self._console(server)[-1:] != before, "a new count")
            self.assertEqual(boots, int(self._console(server)[-1][0], 16))

    def _console(self, server: str) -> list[tuple[str, str]]:
        text = self.admin_servers_client.get_console_output(server)["output"]
        return re.findall(r"(?m)^(\w{4}) (\w{4})\r?\n", text)
