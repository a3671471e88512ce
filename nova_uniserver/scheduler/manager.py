"""Nova's scheduler manager, with our filter, weigher and preemption in place."""

import contextlib
import gc
from collections.abc import Sequence
from typing import Any

from oslo_config import cfg
from oslo_service import periodic_task  # type: ignore[import-untyped]

from nova_uniserver.compat import abilities
from nova_uniserver.compat.scheduler import SchedulerManager, Select, group_policy
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.reporting import events, outlets
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler import claims, refusal, request
from nova_uniserver.scheduler.dependencies import WHO, Dependencies
from nova_uniserver.scheduler.filter import UniServerFilter
from nova_uniserver.scheduler.moves.affinity import GroupMove
from nova_uniserver.scheduler.moves.facts import MoveFacts
from nova_uniserver.scheduler.parked import ParkedHosts
from nova_uniserver.scheduler.preemption.preemptor import Preemptor
from nova_uniserver.scheduler.publisher import INTERVAL, SettingsPublisher
from nova_uniserver.scheduler.refusal import REFUSALS
from nova_uniserver.scheduler.weigher import UniServerWeigher
from nova_uniserver.status import notices

# With Python's 700, a search of a large cloud walks the whole heap many times over.
_OBJECTS_PER_COLLECTION = 50_000


class UniServerSchedulerManager(SchedulerManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        filters = refusal.TracedFilters(self.host_manager.enabled_filters)
        self.host_manager.enabled_filters = filters
        self._filter = _ensure(filters, UniServerFilter)
        _ensure(self.host_manager.weighers, UniServerWeigher)
        executor = self._filter.executor
        self._deps = Dependencies(self, executor, self._filter.identity)
        self.wrap_placement_client = None if executor.dry_run else claims.CheckingClient
        self.preemptor = Preemptor(self._deps, self._filter.fleet)
        self._parked = ParkedHosts(self.host_manager, self._deps)
        self._switch_back = self.preemptor.switch_back
        self._publisher = SettingsPublisher(executor, cfg.CONF, self.host)
        self._flavors = Outage(WHO, "read a server's own flavor", reason="own_flavor")
        self._moves = Outage(WHO, "read a server's earlier moves", reason="past_moves")
        self._groups = Outage(WHO, "move an affinity group", reason="group_move")

    def init_host(self, *service: Any) -> None:
        # Only this runs in the worker's own process.
        self._outlets = outlets.connect(cfg.CONF, "scheduler", self.host)
        describe = notices.describer(self._deps.compute, self._deps.priorities)
        self._outlets.enter_context(events.describing(describe))
        super().init_host(*service)
        self._publisher.publish()

    def cleanup_host(self) -> None:
        super().cleanup_host()
        self._outlets.close()

    def update_aggregates(self, ctxt: Any, aggregates: Any) -> None:
        super().update_aggregates(ctxt, aggregates)
        self._publisher.aggregates_changed(aggregates)

    @periodic_task.periodic_task(spacing=INTERVAL)
    def _publish_settings(self, context: Any) -> None:
        self._publisher.publish()

    def place(
        self, select: Select, context: Any, spec: Any, servers: Sequence[str]
    ) -> Any:
        """Return the selections for a request. Select is Nova's own scheduling."""
        with self._parked.tracing(context):
            return self._place_request(select, context, spec, servers)

    def _place_request(
        self, select: Select, context: Any, spec: Any, servers: Sequence[str]
    ) -> Any:
        select = refusal.explaining(select, spec)
        if self._deps.executor.dry_run:
            # Nova places by itself, and the preemptor only reports.
            return self.preemptor.place(
                lambda: select(spec.obj_clone()), context, spec, servers
            )
        try:
            request.correct_flavor(spec)
        except Exception as error:
            self._flavors.failed(error)
            # Nobody is evicted for a priority that may be wrong.
            return select(spec)
        self._flavors.worked()
        move, broken = self._our_move(spec)
        if broken:
            # An empty host that fails every move would otherwise prevent an eviction.
            elsewhere = spec.obj_clone()
            elsewhere.ignore_hosts = [*spec.ignore_hosts, broken]
            with contextlib.suppress(*REFUSALS):
                return self._place(select, context, elsewhere, servers, move)
        return self._place(select, context, spec, servers, move)

    def _our_move(self, spec: Any) -> tuple[MoveFacts | None, str | None]:
        """Return our evacuation or drain, and the host on which it keeps failing."""
        try:
            move = request.move(spec, self._filter.identity)
            if not (move and move.ours):
                return None, None
            broken = placement.broken_host(move.failures.faults)
        except Exception as error:
            self._moves.failed(error)
            return None, None
        self._moves.worked()
        return move, broken

    def _place(
        self,
        select: Select,
        context: Any,
        spec: Any,
        servers: Sequence[str],
        move: MoveFacts | None,
    ) -> Any:
        if move and abilities.CLAIMS and group_policy(spec) == "affinity":
            return self._place_with_group(select, context, spec, move)

        def claim() -> Any:
            # Nova writes into the spec, which preemption needs as it came.
            own = spec.obj_clone()
            if not claims.keeps_apart(own):
                return select(own)
            client, admin = self.placement_client, context.elevated()
            return claims.select_apart(select, client, admin, own)

        switching = self._switch_back.before_refusal(claim, context, spec)
        return self.preemptor.place(switching, context, spec, servers)

    def _place_with_group(
        self, select: Select, context: Any, spec: Any, move: MoveFacts
    ) -> Any:
        def preempt(claim: Any, own: Any, followers: Any) -> Any:
            servers = [spec.instance_uuid]
            return self.preemptor.place(claim, context, own, servers, followers)

        try:
            if not move.takes_its_group:
                return select(spec.obj_clone())
            member = GroupMove(self._deps, context.elevated(), spec, move, select)
            selections = member.place(preempt)
        except REFUSALS:
            raise
        except Exception as error:
            # Nova's own rule still lets it join a member that has arrived.
            self._groups.failed(error)
            return select(spec.obj_clone())
        self._groups.worked()
        return selections

    def _get_sorted_hosts(self, spec_obj: Any, host_states: Any, index: int) -> Any:
        host_states = list(host_states)
        self._parked.note(spec_obj, host_states, index)
        hosts = super()._get_sorted_hosts(spec_obj, host_states, index)
        if hosts or not host_states:
            refusal.clear()
        return self._filter.last_resorts_last(hosts, spec_obj)


def _ensure(plugins: list[Any], wanted: type) -> Any:
    """Return the configured instance, or else append a new one and return that."""
    for plugin in plugins:
        if isinstance(plugin, wanted):
            return plugin
    plugins.append(wanted())
    return plugins[-1]
