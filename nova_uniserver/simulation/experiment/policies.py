"""The policies that are compared."""

import dataclasses
import enum
import sys

from nova_uniserver.policy.priority import HIGHEST
from nova_uniserver.policy.scheduling.placement import (
    HighPriorityHosts,
    LowPriorityHosts,
    Purpose,
)
from nova_uniserver.policy.scheduling.preemption import EvictionAction
from nova_uniserver.simulation.experiment.settings import Settings


class Insight(enum.Enum):
    """What a policy knows of a host, and so what changes the host's state."""

    #: It is Reliable whenever it is up.
    NOTHING = enum.auto()
    CRASHES = enum.auto()
    ERRORS = enum.auto()
    #: Only the errors that announce a failure, and the first of them is enough.
    TRUTH = enum.auto()


@dataclasses.dataclass(frozen=True)
class Policy:
    name: str
    insight: Insight
    drains: bool = True
    #: Those of the report neither evacuate nor restore.
    recovers: bool = True
    #: Keeps high priority on nominal hosts, and switches one when they are full.
    switches: bool = False

    def adapt(self, settings: Settings) -> Settings:
        """Return the settings under which this policy runs."""
        if self.recovers:
            return settings
        hosts = "nominal" if self.switches else "reliable"
        return dataclasses.replace(
            settings,
            placement=dataclasses.replace(
                settings.placement,
                high_priority_hosts=HighPriorityHosts(hosts),
                low_priority_hosts=LowPriorityHosts.UNRELIABLE,
            ),
            preemption=dataclasses.replace(
                settings.preemption,
                preempt_on=frozenset({Purpose.BOOT, Purpose.DRAIN}),
                max_evictable_priority=HIGHEST - 1,
                action=EvictionAction.DELETE,
                max_per_hour=sys.maxsize,
            ),
            retreat=False,
        )


SM_R = Policy("sm+r", Insight.ERRORS, recovers=False)
SM_NOMIG = Policy("sm+nomig", Insight.ERRORS, drains=False, recovers=False)
NOSM_NOMIG = Policy(
    "nosm+nomig", Insight.NOTHING, drains=False, recovers=False, switches=True
)
REACTIVE = Policy("reactive", Insight.CRASHES)
FULL = Policy("full", Insight.ERRORS)
ORACLE = Policy("oracle", Insight.TRUTH)

OF_THE_REPORT = (SM_R, SM_NOMIG, NOSM_NOMIG)
OURS = (REACTIVE, FULL, ORACLE)
