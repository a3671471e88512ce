"""Checks each of Nova's claims afterwards, and undoes one that has lost a race.

When two claims for a provider meet, placement retries the loser inside its old
transaction. On MariaDB that retry does not see the winner, so both are granted. Of two
such claims, at least the later sees both when it reads the usage afterwards.

Members of an anti-affinity group that move at once race too. Nova's filter sees one
only once it has arrived, and its late check is off in the split conductor layout.
Placement knows of a member from the moment that it is scheduled.
"""

import random
import time
from collections.abc import Mapping
from typing import Any

from nova import exception
from nova.scheduler import utils

from nova_uniserver.cloud import placement
from nova_uniserver.compat import cells, scheduler
from nova_uniserver.compat.scheduler import Select
from nova_uniserver.compat.turns import Turns
from nova_uniserver.policy.scheduling import affinity, refusals
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler import refusal, request
from nova_uniserver.scheduler.dependencies import WHO

_TRIES = 4
# The most seconds between two tries. Both rivals may have given way.
_PAUSE = 0.5
_OUTAGE = Outage(WHO, "read the usage after a claim", reason="claim_check")
_GROUP_OUTAGE = Outage(WHO, "check a move against its server group", reason="peers")
_TURNS = Turns(affinity.TURN_TIME)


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


def keeps_apart(spec: Any) -> bool:
    """Return whether the request moves a member of an anti-affinity group."""
    # A rebuild claims nothing, so there would be nothing but its own to give back.
    if utils.request_is_rebuild(spec):
        return False
    return bool(scheduler.group_policy(spec) == "anti-affinity" and cells.of(spec))


def select_apart(select: Select, client: Any, context: Any, spec: Any) -> Any:
    """Call select, which claims a host or raises, until the host is free of peers.

    Of two workers that claim one host, at least the later sees the other. The
    turn only spares requests in one worker from both giving way.
    """
    ignored = list(spec.ignore_hosts or [])
    with _TURNS.take(spec.instance_group.uuid):
        while True:
            # Nova's request filters write into the spec.
            attempt = spec.obj_clone()
            attempt.ignore_hosts = ignored
            try:
                selections = select(attempt)
            except refusal.REFUSALS:
                if ignored != list(spec.ignore_hosts or []):
                    raise refusal.because(refusals.ANTI_AFFINITY) from None
                raise
            chosen = selections[0][0]
            if not give_way(client, context, spec, chosen.compute_node_uuid):
                return selections
            ignored.append(chosen.service_host)


def give_way(client: Any, context: Any, spec: Any, provider: str) -> bool:
    """Undo the server's claim if its peers have claimed that host too."""
    try:
        found = client.get_allocations_for_resource_provider(context, provider)
    except Exception as error:
        _GROUP_OUTAGE.failed(error)
        return False
    _GROUP_OUTAGE.worked()
    server = spec.instance_uuid
    if request.peers(spec, [server]).slots(found.allocations):
        return False
    if not client.remove_provider_tree_from_instance_allocation(
        context, server, provider
    ):
        # The conductor then puts the allocation back as it was.
        raise exception.NoValidHost(reason="A claim could not be undone.")
    return True
