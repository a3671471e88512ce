"""Makes a cloud full for one test's servers, and for nobody else's."""

import json
import uuid
from collections.abc import Callable
from typing import Any

from tempest.lib import exceptions

_TRIES = 10


class Scarcity:
    """A trait confines the servers to a host, whose memory is then booked up."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.trait = f"CUSTOM_TEMPEST_{uuid.uuid4().hex.upper()}"
        self._opened: set[str] = set()
        self._bookings: list[str] = []

    def open(self, provider: str) -> None:
        self._client.put(f"/traits/{self.trait}", "")
        self._opened.add(provider)
        self._change_traits(provider, lambda traits: traits | {self.trait})

    def close(self, provider: str) -> None:
        self._change_traits(provider, lambda traits: traits - {self.trait})

    def fill(self, provider: str) -> None:
        path = f"/resource_providers/{provider}"
        memory = self._get(f"{path}/inventories/MEMORY_MB")
        capacity = (memory["total"] - memory["reserved"]) * memory["allocation_ratio"]
        free = int(capacity) - self._get(f"{path}/usages")["usages"]["MEMORY_MB"]
        while free > 0:
            piece, consumer = min(free, memory["max_unit"]), str(uuid.uuid4())
            booking = {
                "allocations": {provider: {"resources": {"MEMORY_MB": piece}}},
                "project_id": self._client.tenant_id,
                "user_id": self._client.user_id,
                "consumer_generation": None,
            }
            self._client.put(f"/allocations/{consumer}", json.dumps(booking))
            self._bookings.append(consumer)
            free -= piece

    def relieve(self) -> None:
        while self._bookings:
            self._client.delete(f"/allocations/{self._bookings.pop()}")

    def undo(self) -> None:
        self.relieve()
        for provider in self._opened:
            self.close(provider)
        if self._opened:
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
