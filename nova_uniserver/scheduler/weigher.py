"""Ranks the hosts that passed by how well they match a server's priority."""

from collections.abc import Sequence
from typing import Any

from nova.scheduler import weights
from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import aggregate
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.scheduler import request


class UniServerWeigher(weights.BaseHostWeigher):
    minval = 0
    maxval = 1

    def __init__(self) -> None:
        options = conf.checked(cfg.CONF)
        group = options.uniserver
        self._multiplier: float = 0 if group.dry_run else group.weight_multiplier
        self._priorities = conf.priority.settings(options)
        self._rule = conf.placement.settings(options)

    def weight_multiplier(self, *host_state: Any) -> float:
        return self._multiplier

    def weigh_objects(self, weighed: Sequence[Any], spec: Any) -> list[float]:
        rank = request.rank(spec, self._priorities)
        return [self._weight(each.obj, rank) for each in weighed]

    def _weigh_object(self, host_state: Any, spec: Any) -> float:
        return self._weight(host_state, request.rank(spec, self._priorities))

    def _weight(self, host_state: Any, rank: Rank) -> float:
        status = marks.status(host_state.stats)
        quarantined = any(
            aggregate.quarantined(a.metadata) for a in host_state.aggregates
        )
        return placement.weight(status, rank, self._rule, quarantined)
