"""Nova's scheduler manager, with our filter and weigher always in place."""

from typing import Any

import oslo_messaging
from nova import exception
from nova.scheduler import manager
from oslo_config import cfg

from nova_uniserver.scheduler import anti_affinity
from nova_uniserver.scheduler.filter import UniServerFilter
from nova_uniserver.scheduler.weigher import UniServerWeigher


class UniServerSchedulerManager(manager.SchedulerManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._filter = _ensure(self.host_manager.enabled_filters, UniServerFilter)
        _ensure(self.host_manager.weighers, UniServerWeigher)
        self._dry_run = cfg.CONF.uniserver.dry_run

    @oslo_messaging.expected_exceptions(exception.NoValidHost)
    def select_destinations(
        self, context: Any, spec_obj: Any = None, **arguments: Any
    ) -> Any:
        parent = super().select_destinations
        if spec_obj is None:
            return parent(context, **arguments)

        def select(spec: Any) -> Any:
            return parent(context, spec_obj=spec, **arguments)

        claims = arguments.get("instance_uuids") and arguments.get("return_objects")
        if claims and not self._dry_run and anti_affinity.applies(spec_obj):
            return anti_affinity.select_apart(
                select, self.placement_client, context.elevated(), spec_obj
            )
        return select(spec_obj)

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
