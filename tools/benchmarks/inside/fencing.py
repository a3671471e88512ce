"""Times the way from a confirmed fence to the first request for an evacuation.

The recovery service runs against the real APIs and databases. Its requests to evacuate
are withheld as they leave, so that each round finds the same servers on the same host.
"""

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    FenceCount,
    RecoveryRecord,
    Trust,
)
from nova_uniserver.cloud.marks.cached import CachingMarkStore
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.exception import Conflict
from nova_uniserver.recovery.fencing.devices import Devices
from nova_uniserver.recovery.service import RecoveryService
from nova_uniserver.reporting import events
from tools.benchmarks.inside.crowd import Crowd
from tools.labcloud.plan import LabError
from tools.labcloud.waiting import until

# The others scan the whole fleet when a service starts, and each round starts one.
_LOOPS = ("leadership", "login", "watch", "disabled", "storage", "moves", "drains")
_REPORT_INTERVAL, _SILENCE = 3, 12
_AGENT = '#!/bin/sh\ngrep -q action=status || exit 0\necho "Status: OFF"\nexit 2\n'
# The marks that fit into one request.
_BATCH = 500


class Fences:
    """Lets one host die again and again. Make it before the crowd grows."""

    def __init__(self, crowd: Crowd) -> None:
        self._crowd, access = crowd, conf.auth.access(cfg.CONF)
        self._compute = ComputeApi(access)
        self._store = CachingMarkStore(self._compute)
        self._service = next(
            s for s in self._compute.services() if "compute" in s.binary
        )
        self._host = self._service.host
        _publish_a_store(PlacementApi(access))

    def times(self, rounds: int) -> list[float]:
        """Return the seconds of each round, after a warm-up."""
        with self._options() as devices:
            (device,) = devices.switches(self._host)
            trust, known = Trust((device.fingerprint,), True), self._store.read().trust
            hosts = self._crowd.hosts()
            new = [(Trust, each, trust) for each in hosts if known.get(each) != trust]
            for start in range(0, len(new), _BATCH):
                self._store.write(*new[start : start + _BATCH])
            return [self._round() for _ in range(rounds + 1)][1:]

    @contextlib.contextmanager
    def _options(self) -> Iterator[Devices]:
        with (
            tempfile.TemporaryDirectory() as directory,
            contextlib.ExitStack() as stack,
        ):
            agent, devices = Path(directory, "fence_off"), Path(directory, "devices")
            agent.write_text(_AGENT)
            agent.chmod(0o700)
            devices.write_text(f"[{self._host} bmc]\nagent = {agent}\n")
            devices.chmod(0o600)
            for name, value, group in (
                ("report_interval", _REPORT_INTERVAL, None),
                ("silence", _SILENCE, conf.fencing.GROUP),
                ("settle_time", 0, conf.fencing.GROUP),
                ("devices_file", str(devices), conf.fencing.GROUP),
            ):
                cfg.CONF.set_override(name, value, group)
                stack.callback(cfg.CONF.clear_override, name, group)
            yield Devices(devices)

    def _round(self) -> float:
        fenced, requested = list[float](), list[float]()
        silent, faults = list[str](), list[str]()

        def note(event: events.Event) -> None:
            if event.kind is events.Kind.FENCED:
                fenced.append(time.perf_counter())
            elif event.kind is events.Kind.FAULT:
                faults.append(event.sentence)

        def withhold(*_: Any) -> None:
            requested.append(time.perf_counter())
            raise Conflict("the benchmark withholds the request")

        with (
            self._heartbeats(silent),
            events.listening(note),
            mock.patch.object(ComputeApi, "evacuate", withhold),
            _running() as service,
        ):
            beating = service.heartbeat_monitor.beating
            until(lambda: beating(self._host), "the heartbeats")
            silent.append(self._host)
            until(lambda: requested or faults, "a request to evacuate")
        if not requested:
            raise LabError(faults[0])
        if len(fenced) != 1:
            raise LabError(f"{len(fenced)} hosts were fenced, and not one")
        self._revive()
        print(f"{requested[0] - fenced[0]:.3f}", flush=True)
        return requested[0] - fenced[0]

    @contextlib.contextmanager
    def _heartbeats(self, silent: list[str]) -> Iterator[None]:
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(_REPORT_INTERVAL):
                self._crowd.beat(*silent)

        thread = threading.Thread(target=beat)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _revive(self) -> None:
        found = self._store.read()
        counts = ((FenceCount, name, None) for name in found.fence_counts)
        self._store.write((RecoveryRecord, self._host, None), *counts)
        self._compute.force_down_by_host(self._service, False)


@contextlib.contextmanager
def _running() -> Iterator[RecoveryService]:
    service = RecoveryService(cfg.CONF)
    for name in _LOOPS:
        service._loops[name].start()
    try:
        yield service
    finally:
        service.stop()


def _publish_a_store(placement: PlacementApi) -> None:
    """Give the fake hosts the trait of shared disks, so that their servers can move."""
    placement.call("PUT", f"/traits/{marks.SHARED_DISKS}")
    for provider in placement.providers():
        path = f"/resource_providers/{provider}/traits"
        body = placement.call("GET", path)
        traits = sorted({*body["traits"], marks.SHARED_DISKS})
        placement.call("PUT", path, body | {"traits": traits})
