"""Reads a system's power and inlet temperature from Redfish."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nova_uniserver.conf.bmc import RedfishSettings
from nova_uniserver.policy.power.meters import Sample
from nova_uniserver.sources.base import SourceError
from nova_uniserver.sources.bmc.log import Refused
from nova_uniserver.sources.bmc.redfish_client import Resource, connect, link_in

#: A reading must lie above 0, which BMCs give for a missing sensor, and up to these.
MAX_WATTS, MAX_INLET = 30_000, 70
_MOST_CHASSIS = 8
# These kinds of chassis hold more than a server, or only a piece of one.
_AROUND = ("Rack", "RackGroup", "Row", "Pod", "Zone", "ImmersionTank")
_PIECES = ("Component", "Card", "Module", "Expansion", "Sidecar", "StorageEnclosure")
# Parts have inlets too, which the server has warmed: "P/S 1 Inlet", "GPU_Inlet_Temp".
_OF_A_PART = re.compile(
    r"(?<![a-z])(p/?su?|vr|hdd?|bp|nic|ocp|io|hsc|bmc)(?![a-z])"
    r"|psu|power|pwr|cpu|gpu|dimm|pci|riser|mezz|nvme|liquid|coolant|exhaust|outlet"
)
_INLET, _AMBIENT = re.compile("inlet|intake"), re.compile(r"ambient|\broom\b")
_NAMES = ("Name", "DeviceName", "PhysicalContext", "PhysicalSubContext")

#: Returns the resource that a property of another links to, or else an empty one.
_Follow = Callable[[Resource, str], Resource]


def read(settings: RedfishSettings, timeout: float) -> Sample:
    """Return a sample of the system at the settings' URL, or raise SourceError."""
    faults: list[SourceError] = []
    with connect(settings, timeout) as bmc:

        def get(reference: object) -> Resource:
            try:
                return bmc.get(link) if (link := link_in(reference)) else {}
            except Refused:
                raise
            except SourceError as fault:
                # Firmware links to resources that it does not serve.
                faults.append(fault)
                return {}

        def follow(resource: Resource, name: str) -> Resource:
            return get(resource.get(name))

        system = bmc.get(settings.url)
        links = _objects(_object(system, "Links"), "Chassis")[:_MOST_CHASSIS]
        own, shared = _own_and_shared(list(filter(None, map(get, links))))
        watts = (w for each in own for w in _watts(each, follow))
        inlets = (t for each in (*own, *shared) for t in _inlets(each, follow))
        on = system.get("PowerState") != "Off"
        sample = Sample(
            on,
            next(filter(None, watts), None),
            next(filter(None, inlets), None) if on else None,
        )
    if faults and not (sample.watts or sample.inlet):
        raise faults[0]
    return sample


def _own_and_shared(found: Sequence[Resource]) -> tuple[list[Resource], list[Resource]]:
    """Return the chassis of this system alone, and those whose air it shares."""
    whole = [each for each in found if each.get("ChassisType") not in _PIECES]
    # Some BMCs have one chassis only, and call it a module or an enclosure.
    chassis = whole or found
    outer = (*_AROUND, "Enclosure") if len(chassis) > 1 else _AROUND
    own = [
        each
        for each in chassis
        if each.get("ChassisType") not in outer
        and len(_objects(_object(each, "Links"), "ComputerSystems")) <= 1
    ]
    return own, [each for each in chassis if each not in own]


def _watts(chassis: Resource, follow: _Follow) -> Iterator[float | None]:
    """Yield the chassis's power from the newer resource, and then from the older."""
    metrics = follow(chassis, "EnvironmentMetrics")
    yield _reading(_object(metrics, "PowerWatts"), "Reading", MAX_WATTS)
    # Further members are subsystems, such as the CPUs.
    for control in _objects(follow(chassis, "Power"), "PowerControl")[:1]:
        yield _reading(control, "PowerConsumedWatts", MAX_WATTS)


def _inlets(chassis: Resource, follow: _Follow) -> Iterator[float | None]:
    """Yield the chassis's inlet temperature from each resource, the best first.

    The temperature in EnvironmentMetrics is left out, since it may be a CPU's.
    """
    metrics = follow(follow(chassis, "ThermalSubsystem"), "ThermalMetrics")
    summary = _object(metrics, "TemperatureSummaryCelsius")
    yield _reading(_object(summary, "Intake"), "Reading", MAX_INLET)
    newer = _objects(metrics, "TemperatureReadingsCelsius")
    yield _coolest(newer, "Reading", _INLET)
    older = _objects(follow(chassis, "Thermal"), "Temperatures")
    yield _coolest(older, "ReadingCelsius", _INLET)
    yield _reading(_object(summary, "Ambient"), "Reading", MAX_INLET)
    yield _coolest(newer, "Reading", _AMBIENT)
    yield _coolest(older, "ReadingCelsius", _AMBIENT)


def _coolest(
    sensors: Sequence[Resource], key: str, named: re.Pattern[str]
) -> float | None:
    """Return the lowest reading of such sensors. Air only gets warmer in a server."""
    readings = []
    for sensor in sensors:
        source = link_in(sensor, "DataSourceUri").rpartition("/")[2]
        words = " ".join([source, *(link_in(sensor, n) for n in _NAMES)]).lower()
        if named.search(words) and not _OF_A_PART.search(words):
            readings.append(_reading(sensor, key, MAX_INLET))
    return min(filter(None, readings), default=None)


def _reading(sensor: Resource, key: str, most: float) -> float | None:
    value: Any = sensor.get(key)
    if _object(sensor, "Status").get("State") in ("Absent", "Disabled"):
        return None
    with contextlib.suppress(TypeError):
        if 0 < value <= most and value is not True:
            return round(float(value), 1) or None
    return None


def _object(resource: Resource, name: str) -> Resource:
    found = resource.get(name)
    return found if isinstance(found, Mapping) else {}


def _objects(resource: Resource, name: str) -> list[Resource]:
    found = resource.get(name)
    members = found if isinstance(found, list) else []
    return [each for each in members if isinstance(each, Mapping)]
