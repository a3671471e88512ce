"""Nova's scheduler manager, with the same methods in every release."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import oslo_messaging
from nova import exception, objects
from nova.scheduler import manager, utils

from nova_uniserver.compat import abilities
from nova_uniserver.compat.ocata.claims import HoldMarks
from nova_uniserver.compat.ocata.compute_api import Send
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling.eviction_plan import Resources

#: Takes a request spec, and returns a list of selections for each server.
Select = Callable[[Any], Any]
#: What Nova raises while it works out what a request needs, if that is in vain.
IMPOSSIBLE = getattr(exception, "RequestFilterFailed", exception.NoValidHost)


def group_policy(spec: Any) -> str | None:
    if not (group := "instance_group" in spec and spec.instance_group):
        return None
    return str(group.policy if "policy" in group.fields else group.policies[0])


def most_per_host(group: Any) -> int:
    rules = group.rules if "rules" in group.fields else None
    return int((rules or {}).get("max_server_per_host", 1))


class _ClaimingSchedulerManager(manager.SchedulerManager):
    #: Whether placement can tell what is free on all hosts in one call.
    sums_up = True
    wrap_placement_client: Callable[[Any], Any] | None = None

    @property
    def placement_client(self) -> Any:
        """Nova connects at the first use, and so starts while placement is down."""
        client, wrap = super().placement_client, self.wrap_placement_client
        return wrap(client) if wrap else client

    def place(
        self, select: Select, context: Any, spec: Any, servers: Sequence[str]
    ) -> Any:
        raise NotImplementedError

    @oslo_messaging.expected_exceptions(exception.NoValidHost)
    def select_destinations(
        self, context: Any, spec_obj: Any = None, **arguments: Any
    ) -> Any:
        parent = super().select_destinations
        if spec_obj is None:
            return parent(context, **arguments)

        def select(spec: Any) -> Any:
            return parent(context, spec_obj=spec, **arguments)

        servers = arguments.get("instance_uuids")
        if not (servers and arguments.get("return_objects")):
            return select(spec_obj)
        return self.place(select, context, spec_obj, servers)

    def keeping_holds(self, placement: Send, marks: HoldMarks) -> Send:
        """Return a route to placement on which holds are safe."""
        return placement

    def unsafe_holds(self) -> Reason | None:
        """Return why a hold would not keep its room now, or None if it would."""
        return None

    def needs(self, context: Any, spec: Any) -> tuple[str, Resources]:
        """Return the query to placement and its resources. This changes the spec."""
        from nova.scheduler import request_filter

        request_filter.process_reqspec(context, spec)
        wanted = utils.resources_from_request_spec(context, spec, self.host_manager)
        return wanted.to_querystring(), wanted.merged_resources()

    def host_states(self, context: Any, providers: Collection[str], spec: Any) -> Any:
        """Return the states of these hosts, which the caller may change."""
        return self.host_manager.get_host_states_by_uuids(
            context, list(providers), spec
        )

    def vacate(self, state: Any, servers: Sequence[Resources]) -> None:
        """Show the filters a host without these servers."""
        state.num_instances -= len(servers)

    def refresh_group(self, context: Any, spec: Any) -> None:
        uuid = spec.instance_group.uuid
        spec.instance_group = objects.InstanceGroup.get_by_uuid(context, uuid)
        utils.setup_instance_group(context, spec)

    def consume(self, state: Any, spec: Any) -> None:
        """Count the spec's server on this host."""
        self._consume_selected_host(state, spec, instance_uuid=spec.instance_uuid)

    def choose(self, state: Any, spec: Any, claim: Any, version: str) -> Any:
        """Count the spec's server on this host, and return its selection."""
        self.consume(state, spec)
        return objects.Selection.from_host_state(state, claim, version)


def _manager() -> Any:
    if abilities.CLAIMS:
        return _ClaimingSchedulerManager
    from nova_uniserver.compat.ocata.scheduler_manager import OldSchedulerManager

    return OldSchedulerManager


SchedulerManager: Any = _manager()
