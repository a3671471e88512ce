"""Reads for the scheduler which hosts are in maintenance, and which are hot.

Nova sends each change of an aggregate to the schedulers, but that message can be late
or get lost. So the marks are read from the database, for each request.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from nova_uniserver.cloud.marks import aggregate, power
from nova_uniserver.cloud.marks.aggregate import Maintenance, MaintenanceEnd
from nova_uniserver.cloud.marks.parking import OWNER
from nova_uniserver.compat import aggregates
from nova_uniserver.policy.power.meters import HotHosts

_ENDED = aggregate.key_of(MaintenanceEnd, "")
#: The keys of both kinds of mark begin with this.
_BOTH = aggregate.key_of(Maintenance, "").removesuffix(":")


class MaintenanceMarks(NamedTuple):
    in_force: Mapping[str, Maintenance]
    #: The hosts whose maintenance has just ended.
    ended: Collection[str]
    hot: HotHosts

    @property
    def parked(self) -> set[str]:
        """The hosts whose maintenance parking owns."""
        return {host for host, mark in self.in_force.items() if mark.roll == OWNER}


def read() -> MaintenanceMarks:
    metadata = aggregates.metadata(_BOTH, power.HOT)
    ended = {key.removeprefix(_ENDED) for key in metadata if key.startswith(_ENDED)}
    in_force = aggregate.maintenance_in(metadata, [])
    return MaintenanceMarks(in_force, ended, power.hot_hosts(metadata))
