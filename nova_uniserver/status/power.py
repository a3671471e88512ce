"""Reads what saves power and how much, with the same few calls for any fleet."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nova_uniserver import conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.parking import Parking
from nova_uniserver.cloud.marks.power import PowerStore
from nova_uniserver.cloud.placement import PlacementApi, Usage
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.power import savings
from nova_uniserver.policy.power.energy import JOULES_PER_KWH, PowerModel
from nova_uniserver.policy.power.meters import Heat, Meter
from nova_uniserver.policy.power.savings import EnergySaved, Saving
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.reporting.gauges import Gauge
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview

MEASURED, ESTIMATED = "measured", "estimated"


class HostPower(NamedTuple):
    host: str
    #: "on", "down", or the stage of its parking.
    state: str
    margins: str
    #: None for a host that is down, and may or may not draw power.
    watts: float | None
    watts_basis: str | None
    saves_watts: float | None
    saves_basis: str | None
    #: Always measured.
    inlet_celsius: float | None
    hot: bool


@dataclasses.dataclass(frozen=True)
class PowerStatus:
    hosts: list[HostPower]
    parked: list[str]
    not_woken: list[str]
    extended: list[str]
    saved: EnergySaved | None

    def watts(self, basis: str) -> float:
        return sum(e.watts or 0 for e in self.hosts if e.watts_basis == basis)

    def saves_watts(self, basis: str) -> float:
        return sum(e.saves_watts or 0 for e in self.hosts if e.saves_basis == basis)


def read(overview: FleetOverview) -> PowerStatus:
    fleet, now = overview.hosts, overview.marks.read_at
    record, model = PowerStore(overview.api).read(), conf.power.model(overview.options)
    load = loads(overview.api, fleet)
    saving = savings_of(fleet, load, record.meters, model, now)
    rows = []
    for name, host in fleet.items():
        meter, saves = record.meters.get(name, Meter()).at(now), saving.get(name)
        watts = meter.watts or _estimate(host, load[name], model)
        state = "on" if host.alive else "down"
        rows.append(
            HostPower(
                name,
                host.parking.label if host.parking else state,
                host.status.margins.value,
                None if watts is None else round(watts, 1),
                None if watts is None else _basis(measured=bool(meter.watts)),
                round(saves.watts, 1) if saves else None,
                _basis(measured=saves.measured) if saves else None,
                meter.inlet,
                host.heat is not Heat.NONE,
            )
        )
    marks = {name: host.parking for name, host in fleet.items() if host.parking}
    return PowerStatus(
        rows,
        [name for name, each in saving.items() if each.parked],
        [name for name, mark in marks.items() if mark.overdue and mark.stage.off],
        [name for name, each in saving.items() if not each.parked],
        record.saved,
    )


def loads(api: ComputeApi, fleet: Mapping[str, HostOverview]) -> dict[str, float]:
    """Return the share of each host's CPUs that is allocated, from one call."""
    usages = PlacementApi(api.access).usages("MEMORY_MB")
    return {name: _load(usages.get(host.provider)) for name, host in fleet.items()}


def savings_of(
    fleet: Mapping[str, HostOverview],
    load: Mapping[str, float],
    meters: Mapping[str, Meter],
    model: PowerModel,
    extended_since: float,
) -> dict[str, Saving]:
    """Return what each host saves that is parked, or runs at extended margins."""
    found = {}
    for name, host in fleet.items():
        if (mark := host.parking) and _is_off(mark):
            found[name] = savings.of_parking(
                meters.get(name, Meter()), model, mark.since
            )
        elif host.alive and host.status.margins is Margins.EXTENDED:
            found[name] = savings.of_margins(load[name], model, extended_since)
    return found


def gauges(overview: FleetOverview) -> Iterator[Gauge]:
    """Yield the gauges of the group "power"."""
    found, bases = read(overview), (MEASURED, ESTIMATED)
    yield Gauge.single("hosts_parked", "Hosts that are parked.", len(found.parked))
    yield Gauge.single(
        "hosts_extended", "Hosts that run at extended margins.", len(found.extended)
    )
    yield Gauge(
        "host_not_woken",
        "1 for each parked host that has not woken in time.",
        ["host"],
        {(host,): 1 for host in found.not_woken},
    )
    yield Gauge.single(
        "hosts_hot",
        "Hosts above max_inlet_temperature.",
        sum(each.hot for each in found.hosts),
    )
    yield Gauge(
        "host_inlet_celsius",
        "The inlet temperature of each host that has a current reading.",
        ["host"],
        {(e.host,): e.inlet_celsius for e in found.hosts if e.inlet_celsius},
    )
    yield Gauge(
        "host_power_watts",
        "What each host draws.",
        ["host", "basis"],
        {(e.host, e.watts_basis): e.watts or 0 for e in found.hosts if e.watts_basis},
    )
    yield Gauge(
        "power_saved_watts",
        "What parking and extended margins save at present.",
        ["basis"],
        {(each,): found.saves_watts(each) for each in bases},
    )
    if saved := found.saved:
        yield Gauge(
            "energy_saved_joules",
            "The energy saved since the counting began.",
            ["by", "basis"],
            {
                ("parking", MEASURED): saved.parked_measured * JOULES_PER_KWH,
                ("parking", ESTIMATED): saved.parked_estimated * JOULES_PER_KWH,
                ("margins", ESTIMATED): saved.margins_estimated * JOULES_PER_KWH,
            },
        )


def _is_off(mark: Parking) -> bool:
    """Return whether the host is parked. One that has not woken may be switched on."""
    return mark.stage is ParkingStage.PARKED and not mark.overdue


def _basis(*, measured: bool) -> str:
    return MEASURED if measured else ESTIMATED


def _estimate(host: HostOverview, load: float, model: PowerModel) -> float | None:
    if host.parking and _is_off(host.parking):
        return model.parked_watts
    return model.watts(load, host.status.margins) if host.alive else None


def _load(usage: Usage | None) -> float:
    if usage is None:
        # Placement lists no host whose memory is all taken.
        return 1.0
    used, free = (
        each.get("VCPU", 0) + each.get("PCPU", 0) for each in (usage.used, usage.free)
    )
    return used / (used + free) if used + free > 0 else 1.0
