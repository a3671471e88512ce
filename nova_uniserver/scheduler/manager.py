"""Nova's scheduler manager, with our filter, weigher and preemption in place."""

import gc
from collections.abc import Sequence
from typing import Any

from oslo_config import cfg

from nova_uniserver.compat.scheduler import SchedulerManager, Select
from nova_uniserver.reporting import outlets
from nova_uniserver.scheduler import anti_affinity
from nova_uniserver.scheduler.filter import UniServerFilter
from nova_uniserver.scheduler.preemptor import Preemptor
from nova_uniserver.scheduler.weigher import UniServerWeigher

# With Python's 700, a search of a large cloud walks the whole heap many times over.
_OBJECTS_PER_COLLECTION = 50_000


class UniServerSchedulerManager(SchedulerManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        self._filter = _ensure(self.host_manager.enabled_filters, UniServerFilter)
        _ensure(self.host_manager.weighers, UniServerWeigher)
        self._dry_run = cfg.CONF.uniserver.dry_run
        self.preemptor = Preemptor(self, self._filter.fleet)

    def init_host(self, *service: Any) -> None:
        # Only this runs in the worker's own process.
        self._outlets = outlets.connect(cfg.CONF, "scheduler", self.host)
        super().init_host(*service)

    def cleanup_host(self) -> None:
        super().cleanup_host()
        self._outlets.close()

    def place(
        self, select: Select, context: Any, spec: Any, servers: Sequence[str]
    ) -> Any:
        def plainly() -> Any:
            # Nova writes into the spec, which preemption needs as it came.
            own = spec.obj_clone()
            if self._dry_run or not anti_affinity.applies(own):
                return select(own)
            return anti_affinity.select_apart(
                select, self.placement_client, context.elevated(), own
            )

        return self.preemptor.place(plainly, context, spec, servers)

    def _get_sorted_hosts(self, spec_obj: Any, host_states: Any, index: int) -> Any:
        hosts = super()._get_sorted_hosts(spec_obj, host_states, index)
        return self._filter.last_resorts_last(hosts, spec_obj)


def _ensure(plugins: list[Any], wanted: type) -> Any:
    """The configured instance, or else a new one at the end of the list."""
    for plugin in plugins:
        if isinstance(plugin, wanted):
            return plugin
    plugins.append(wanted())
    return plugins[-1]
