"""The clients and settings that preemption and the moves of groups share."""

import dataclasses
from typing import Any, Self

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compat import cells
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.scheduling.placement import PlacementSettings
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings
from nova_uniserver.reporting.executor import Executor


@dataclasses.dataclass(frozen=True)
class Dependencies:
    #: Nova's scheduler manager, as compat has it.
    nova: Any
    #: Both log in as our own user, never as the one who asks for room.
    compute: ComputeApi
    placement: PlacementApi
    priorities: PrioritySettings
    rule: PlacementSettings
    settings: PreemptionSettings
    executor: Executor

    @classmethod
    def read(cls, nova: Any, executor: Executor, options: cfg.ConfigOpts) -> Self:
        access = conf.auth.access(options)
        placement = PlacementApi(access)
        placement.route = nova.keeping_holds(placement.route, marks)
        return cls(
            nova,
            ComputeApi(access),
            placement,
            conf.priority.settings(options),
            conf.placement.settings(options),
            conf.preemption.settings(options),
            executor,
        )

    @property
    def cells(self) -> dict[str, Any]:
        return cells.by_uuid(self.nova.host_manager)
