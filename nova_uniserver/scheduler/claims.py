"""Reads the usage back after each of Nova's claims, and undoes one that was too many.

When two claims for a provider meet, placement retries the loser inside its old
transaction. On MariaDB that retry does not see the winner, so both are granted. Of two
such claims, at least the later sees both when it reads the usage afterwards.
"""

import random
import time
from collections.abc import Mapping
from typing import Any

from nova import exception

from nova_uniserver.cloud import placement
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.reporting.outage import Outage

_TRIES = 4
# The most seconds between two tries. Both rivals may have given way.
_PAUSE = 0.5
_OUTAGE = Outage("The scheduler", "read the usage after a claim", reason="claim_check")


class CheckingClient:
    """Nova's placement client, with claims that are read back."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def claim_resources(
        self, context: Any, server: str, request: Any, *args: Any, **more: Any
    ) -> bool:
        wanted = {
            provider: each["resources"]
            for provider, each in request["allocations"].items()
        }
        for _ in range(_TRIES):
            if not self._client.claim_resources(
                context, server, request, *args, **more
            ):
                return False
            if not self._overcommitted(wanted):
                return True
            self._undo(context, server, wanted)
            time.sleep(random.uniform(0, _PAUSE))
        return False

    def _overcommitted(self, wanted: Mapping[str, Resources]) -> bool:
        try:
            found = any(self._exceeded(*each) for each in wanted.items())
        except Exception as error:
            # Placement has granted the claim, which is all that stock Nova asks for.
            _OUTAGE.failed(error)
            return False
        _OUTAGE.worked()
        return found

    def _exceeded(self, provider: str, resources: Resources) -> bool:
        def read(what: str) -> Any:
            return self._client.get(f"/resource_providers/{provider}/{what}").json()

        inventories = placement.parse_inventories(read("inventories"))
        return placement.exceeded(inventories, read("usages")["usages"], resources)

    def _undo(self, context: Any, server: str, wanted: Mapping[str, Resources]) -> None:
        client = self._client
        claim = client.get_allocs_for_consumer(context, server)
        held = claim["allocations"]
        # An evacuated server keeps what it has on its source, and in a shared pool.
        evacuated = bool(held.keys() - wanted.keys())
        for provider in wanted:
            if not (evacuated and self._is_shared(context, provider)):
                held.pop(provider, None)
        if not client.put_allocations(context, server, claim):
            raise exception.NoValidHost(reason="A claim could not be undone.")

    def _is_shared(self, context: Any, provider: str) -> bool:
        found = self._client.get_provider_traits(context, provider)
        return placement.SHARING in found.traits
