"""Blocklists a silent host, verifies its block, and lifts the block again.

A mark is written before each block, and removed only after it. So a successor finds
every block, wherever a service was killed.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import host_summary, no_guests
from nova_uniserver.cloud.marks.aggregate import NAME, Block, MarkStore, key_of
from nova_uniserver.cloud.service import Service
from nova_uniserver.conf.fencing import FencingSettings
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import blocklist
from nova_uniserver.policy.recovery.blocklist import CephView, Entry, Guest
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.fencing.agents import AgentFailed
from nova_uniserver.recovery.fencing.blocklist import ceph
from nova_uniserver.recovery.fencing.blocklist.disks import DiskReader
from nova_uniserver.recovery.fencing.devices import Device, Devices
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

#: Seconds for which a fence waits for the watches of a dead host to expire. Ceph's
#: osd_client_watch_timeout is 30 s, and the host has been silent for some time.
WATCH_WAIT = 30.0
#: Seconds after its mark within which a block that has been requested may appear.
IN_DOUBT = ceph.CHANGE_TIMEOUT + 10.0


@dataclasses.dataclass
class Blocklist:
    compute: ComputeApi
    mark_store: MarkStore
    heartbeat_monitor: HeartbeatMonitor
    devices: Devices
    #: Returns what a host has published, or None if Nova cannot show it.
    cpu_info: Callable[[str], Mapping[str, Any] | None]
    executor: Executor
    settings: FencingSettings

    def __post_init__(self) -> None:
        #: By host and the time of its block, its servers' disks. They cannot change
        #: on a dead host, but an evacuation deletes the attachments that tell of them.
        self._guests: dict[tuple[str, float], dict[str, Guest]] = {}
        #: By the same key, the first of the host's words that it has no guests.
        self._first_word: dict[tuple[str, float], str] = {}
        #: By the same key, when to look whether an operator has lifted the block.
        self._next_look: dict[tuple[str, float], float] = {}

    def proves_address(self, name: str, device: Device) -> bool | None:
        """Return whether a host's guests use the device's address, or None if none do.

        The name is as in the devices file.
        """
        snapshot = self.heartbeat_monitor.snapshot
        host = snapshot.names.get(name) if snapshot else None
        try:
            if not host or (published := self.cpu_info(host)) is None:
                return None
            reader = DiskReader(self.compute, host_summary.read(published))
            return reader.proves_address(host, device, self.settings.agent_timeout)
        except (Refused, Unreachable):
            # An outage of Nova is reported elsewhere, and not for each device.
            return None

    def add(
        self, service: Service, device: Device, recheck: Callable[[], object]
    ) -> None:
        """Blocklist a host whose watches have expired, or raise AgentFailed.

        Recheck raises if the fence is to be called off.
        """
        host, guests = service.host, self._read_guests(service.host, {})
        deadline = clock.monotonic() + WATCH_WAIT
        view = self._view(device, guests)
        while blocklist.still_watches(view) and clock.monotonic() < deadline:
            time.sleep(self.settings.watch_interval)
            view = self._view(device, guests)
        recheck()
        if cause := blocklist.refusal([*guests.values()], view, self._others(device)):
            raise AgentFailed(cause)
        old = self.mark_store.read().blocks.get(host)
        if old and old.address != view.address:
            raise AgentFailed(f"its earlier block of {old.address} is not lifted")
        relied_on, now = bool(old and old.relied_on), round(clock.now(), 1)
        self._write(host, Block(service.id, view.address, now, relied_on))
        self._guests[host, now] = {s: g for s, g in guests.items() if not g.error}
        self.executor.write(lambda: ceph.add(device))
        readable = (name for name, each in view.images.items() if not each.error)
        ceph.spread(device, readable, self.settings.agent_timeout)
        recheck()

    def verify(self, host: str) -> dict[str, Reason | None]:
        """Return for each server why the host's block does not count for it, if so.

        Raise AgentFailed if the block is not in place.
        """
        block = self.mark_store.read().blocks.get(host)
        if not block or not (device := self._device(host, block)):
            raise AgentFailed("the mark or the device of its block in Ceph is gone")
        if not block.relied_on:
            self._write(host, dataclasses.replace(block, relied_on=True))
        known = self._guests.setdefault((host, block.since), {})
        guests = self._read_guests(host, known)
        view, others = self._view(device, guests), self._others(device)
        if view.entry is not Entry.OURS:
            raise AgentFailed(f"{device.label}: {view.address} is {view.entry}")
        new = {s: g for s, g in guests.items() if not g.error and s not in known}
        # Their pools were not known when the block was added.
        if names := blocklist.image_names(new.values()):
            readable = (name for name in names if not view.images[name].error)
            ceph.spread(device, readable, self.settings.agent_timeout)
        known |= new
        return {s: blocklist.obstacle(each, view, others) for s, each in guests.items()}

    def run(self) -> float:
        """Lift each block that is not needed any more. Return the seconds to wait."""
        if snapshot := self.heartbeat_monitor.snapshot:
            for host, block in snapshot.marks.blocks.items():
                if self.heartbeat_monitor.beating(host):
                    service = self.heartbeat_monitor.service(host, snapshot)
                    with self.executor.isolating(host):
                        self._try_to_lift(service, block)
        return self.settings.watch_interval

    def _try_to_lift(self, service: Service, block: Block) -> None:
        host = service.host
        # The snapshot may be from before the block was relied on.
        if self.mark_store.read().blocks.get(host) != block:
            return
        try:
            if not (device := self._device(host, block)):
                raise AgentFailed(
                    f"no device has the address {block.address}; remove its entry, and "
                    f"then unset {key_of(Block, host)} in aggregate {NAME}"
                )
            # Until then a request to add the block may still be under way.
            settled = clock.now() - block.since > IN_DOUBT
            if self._lift(service, block, device) and settled:
                self._forget(host, block)
        except AgentFailed as cause:
            words = f"cannot lift the block of host {host} in Ceph: {cause}"
            self.executor.report_once(
                Kind.UNRELEASED, words, host=host, reason="block_not_lifted"
            )

    def _lift(self, service: Service, block: Block, device: Device) -> bool:
        """Lift the block if that is safe. Return whether Ceph is rid of it."""
        host, key = service.host, (service.host, block.since)
        why = blocklist.reason_to_lift(
            relied_on=block.relied_on,
            forced_down=service.forced_down,
            no_guests=self._has_no_guests(host, block),
            replaced=service.id != block.service,
        )
        if not why:
            if clock.monotonic() < self._next_look.get(key, 0.0):
                return False
            self._next_look[key] = clock.monotonic() + self.settings.retry_interval
            return self._view(device, {}).entry is not Entry.OURS

        def remove() -> None:
            if not ceph.remove(device):
                return
            words, report = (
                f"lifts the block of host {host} in Ceph",
                self.executor.report,
            )
            report(Kind.RELEASED, f"{words}, because {why}", host=host, reason=why.code)
            if why is blocklist.CALLED_OFF:
                words = (
                    f"has blocklisted host {host} for a time, so its guests may have "
                    "lost their disks; hard-reboot each server that has disk errors"
                )
                report(Kind.GUEST_DOWN, words, host=host, reason="was_blocklisted")

        return self.executor.write(remove)

    def _has_no_guests(self, host: str, block: Block) -> bool:
        """Return whether the host has said so since its block. An old word stays."""
        if not (word := no_guests.read(self.cpu_info(host))):
            return False
        return self._first_word.setdefault((host, block.since), word) != word

    def _forget(self, host: str, block: Block) -> None:
        if self.mark_store.read().blocks.get(host) == block:
            self._write(host, None)
        for memory in (self._guests, self._first_word, self._next_look):
            for key in [key for key in list(memory) if key[0] == host]:
                del memory[key]

    def _read_guests(self, host: str, known: Mapping[str, Guest]) -> dict[str, Guest]:
        if (published := self.cpu_info(host)) is None:
            raise AgentFailed("Nova does not show the host's compute node")
        reader = DiskReader(self.compute, host_summary.read(published))
        servers = self.compute.servers_on(host)
        return {each.id: known.get(each.id) or reader.guest(each) for each in servers}

    def _view(self, device: Device, guests: Mapping[str, Guest]) -> CephView:
        names = blocklist.image_names(guests.values())
        return ceph.view(device, names, self.settings.agent_timeout)

    def _device(self, host: str, block: Block) -> Device | None:
        device = self.devices.blocklist(host)
        return device if device and device.target.address == block.address else None

    def _others(self, device: Device) -> set[str]:
        """Return the addresses from which the other hosts reach Ceph."""
        found = map(self.devices.blocklist, self.devices.hosts)
        return {each.target.address for each in found if each and each is not device}

    def _write(self, host: str, block: Block | None) -> None:
        self.executor.write(lambda: self.mark_store.write((Block, host, block)))
