"""What one policy made of one seed."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.simulation.experiment.cloud import SimulatedCloud
from nova_uniserver.simulation.experiment.draws import PRIORITIES, SIZES
from nova_uniserver.simulation.experiment.model import SimulatedServer

#: The figures that exist for each priority, as NAME_PRIORITY.
BY_PRIORITY = ("killed", "rejected", "unserved")


class FleetSample(NamedTuple):
    time: float
    #: Servers, by priority.
    running: Sequence[int]
    nominal_share: float
    busy_cores: int
    #: The cores at nominal margins that would draw as much.
    power: float

    @classmethod
    def of(cls, cloud: SimulatedCloud) -> Self:
        assumed, running = cloud.settings.assumed, [0] * len(SIZES)
        extended = (assumed.extended_voltage / assumed.nominal_voltage) ** 2
        nominal, busy, power = 0, 0, 0.0
        for host in cloud.hosts:
            nominal += host.margins is Margins.NOMINAL
            for server in host.servers.values():
                if server.down_since is None:
                    running[server.rank.priority] += 1
                    busy += server.size
                    saves = host.margins is Margins.EXTENDED
                    power += server.size * (extended if saves else 1)
        return cls(cloud.env.now, running, nominal / len(cloud.hosts), busy, power)


@dataclasses.dataclass(frozen=True)
class TrialOutcome:
    figures: Mapping[str, float]
    snapshots: Sequence[FleetSample]
    requests: int

    @classmethod
    def of(
        cls,
        cloud: SimulatedCloud,
        servers: Sequence[SimulatedServer],
        snapshots: Sequence[FleetSample],
    ) -> Self:
        figures: dict[str, float] = {
            "high_killed": sum(each.kills for each in servers if each.rank.high),
            "high_downtime_h": cloud.high_downtime / 3600,
        }
        harmed = (
            [each for each in servers if each.kills],
            [each for each in servers if each.rejected],
            [each for each in servers if each.kills or each.rejected or each.evictions],
        )
        for name, found in zip(BY_PRIORITY, harmed, strict=True):
            for priority in PRIORITIES:
                count = sum(each.rank.priority == priority for each in found)
                figures[f"{name}_{priority}"] = count / len(servers)
        busy = sum(each.busy_cores for each in snapshots)
        figures |= {
            "migrations": cloud.migrations,
            "evictions": sum(len(each.evictions) for each in servers),
            "nominal_share": statistics.fmean(s.nominal_share for s in snapshots),
            "energy": sum(each.power for each in snapshots) / busy if busy else 1,
        }
        return cls(figures, snapshots, len(servers))
