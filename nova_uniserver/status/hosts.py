"""Reads the status of all hosts, with the same few calls for a fleet of any size."""

import dataclasses

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.marks.aggregate import (
    Maintenance,
    Marks,
    RecoveryRecord,
    RecoveryStage,
)
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.cloud.marks.parking import OWNER, Parking
from nova_uniserver.cloud.service import COMPUTE, Service
from nova_uniserver.policy.health.storage import StorageReport
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.power.meters import Heat
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.scheduling.placement import HostStatus, StoragePath


@dataclasses.dataclass(frozen=True)
class HostOverview:
    service: Service
    #: Its UUID in placement.
    provider: str
    #: What it has last published. None if it runs stock Nova.
    summary: HostSummary | None
    paused_until: float | None
    rack: str | None
    quarantined_until: float | None
    recovery: RecoveryRecord | None
    maintenance: Maintenance | None = None
    #: Set while it is parked, or on its way there or back.
    parking: Parking | None = None
    heat: Heat = Heat.NONE

    @property
    def name(self) -> str:
        return self.service.host

    @property
    def status(self) -> HostStatus:
        return self.summary.status if self.summary else HostStatus()

    @property
    def alive(self) -> bool:
        return self.service.up and not self.service.forced_down

    @property
    def usable(self) -> bool:
        """Whether it takes new servers."""
        return self.alive and not (self.service.disabled or self.maintenance)

    @property
    def held_by_parking(self) -> bool:
        """Whether parking owns its maintenance, and no operator or roll."""
        return self.maintenance is not None and self.maintenance.roll == OWNER

    @property
    def storage_lost(self) -> bool:
        return self.status.storage is not StoragePath.OK

    @property
    def storage(self) -> str | None:
        """The stores that it has lost and how its guests fare, or else "ok"."""
        report = self.summary.storage if self.summary else StorageReport()
        if not report.lost:
            return StoragePath.OK.value if report.reached else None
        stores = ", ".join(each.name for each in report.lost)
        return f"lost {stores}; guests {report.guests}"

    @property
    def fenced(self) -> bool:
        return self.recovery is not None and self.recovery.stage == RecoveryStage.OFF

    @property
    def state(self) -> State:
        """The state by which it is drained. In maintenance, a dry run's is void."""
        void = self.maintenance and self.status.dry_run
        return State.RELIABLE if void else self.status.state

    @property
    def draining(self) -> bool:
        return self.alive and self.draining_since is not None

    @property
    def draining_since(self) -> float | None:
        """When it stopped being Reliable or its maintenance began, if earlier."""
        failing = self.summary if self.status.state is not State.RELIABLE else None
        causes = (failing, self.maintenance)
        return min((each.since for each in causes if each), default=None)


def hosts(api: ComputeApi, marks: Marks) -> dict[str, HostOverview]:
    """Return the hosts by name, in order. Bare-metal nodes are left out."""
    services = {each.host: each for each in api.services() if each.binary == COMPUTE}
    found = {}
    for view in api.hypervisors():
        name = view["service"]["host"]
        if name in services and view["hypervisor_type"] != "ironic":
            rack = marks.racks.get(name)
            in_use = marks.parking_stage(name) is ParkingStage.ON
            found[name] = HostOverview(
                services[name],
                view["id"],
                host_summary.read(view["cpu_info"]),
                marks.paused_until(name),
                rack.name if rack else None,
                marks.latest_end(rack.quarantine) if rack else None,
                marks.records.get(name),
                marks.maintenance.get(name),
                None if in_use else marks.parking[name],
                heat=marks.hot.heat(name, marks.read_at),
            )
    return dict(sorted(found.items()))
