"""Proves an empty host's fence devices, by switching each level off and on again.

Meanwhile a pause keeps the recovery service away, and a hold keeps new servers away.
Both expire, so a test that is killed leaves nothing behind for good.
"""

import contextlib
import dataclasses
import enum
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.marks.aggregate import MarkStore, Until
from nova_uniserver.cloud.placement import Claim, PlacementApi
from nova_uniserver.conf.fencing import FencingSettings
from nova_uniserver.exception import BadInput, Conflict, Refused, Unreachable
from nova_uniserver.policy.recovery.blocklist import Entry
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.blocklist import ceph
from nova_uniserver.recovery.fencing.devices import Level
from nova_uniserver.status import hosts

LOG = logging.getLogger(__name__)
_SWITCH_ON_TRIES = 3
# Any edit of a service moves its timestamp too, so one change is no heartbeat.
_BEATS = 2
# Every flavor needs some.
_MEMORY = "MEMORY_MB"
# Seconds. A long hold would delay the recovery service's search for expired ones.
_LEASE = 120.0


class LevelResult(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    #: Only a crash could test fence_kdump, and only a guest an address in Ceph.
    SKIPPED = "skipped"
    #: An earlier level has left the host down, or the test was interrupted.
    NOT_TESTED = "not tested"


@dataclasses.dataclass(frozen=True)
class LevelOutcome:
    level: Level
    result: LevelResult
    details: str


class _TestFailed(Exception):
    """A level has not been proven. The message says why."""


@dataclasses.dataclass
class PowerTest:
    compute: ComputeApi
    host: hosts.HostOverview
    settings: FencingSettings
    #: Seconds that the host has to come back.
    boot_timeout: float
    #: Ends the test early. A call of an agent is never cut short, since an agent that
    #: outlived the test could switch the power off after the test has switched it on.
    interrupted: threading.Event

    def __post_init__(self) -> None:
        self._name = self.host.name
        self._placement = PlacementApi(self.compute.access)
        self._pause = _TestPause(MarkStore(self.compute), self._name)
        #: Whether the probe listed guests, and got any answer, while the host ran.
        self._lists_guests = self._responded = False
        #: From a switch-off until the host is seen to run.
        self._may_be_down = False
        self._left_off = False

    def run(self, levels: Sequence[Level]) -> list[LevelOutcome]:
        """Test each level. Raise BadInput, with nothing switched, if that is unsafe."""
        with contextlib.ExitStack() as stack:
            try:
                self._check_empty()
                self._check_running()
                held = stack.enter_context(
                    _holding_all_room(self._placement, self.host.provider)
                )
            except _TestFailed as cause:
                raise BadInput(f"{self._name} is not tested: {cause}") from None
            except Conflict:
                raise BadInput(f"{self._name} has just been given a server") from None
            stack.callback(self._end_pause)
            return [self._outcome(level, held) for level in levels]

    def _outcome(self, level: Level, held: Collection[str]) -> LevelOutcome:
        if level.hears_crash_kernel:
            return LevelOutcome(level, LevelResult.SKIPPED, "it switches no power")
        if self.interrupted.is_set():
            return LevelOutcome(
                level, LevelResult.NOT_TESTED, "the test was interrupted"
            )
        if level.blocklists:
            return LevelOutcome(level, *self._check_blocklist(level))
        if self._may_be_down or self._left_off:
            return LevelOutcome(
                level, LevelResult.NOT_TESTED, "an earlier level is not restored"
            )
        try:
            self._test(level, held)
        except (_TestFailed, agents.AgentFailed, Refused, Unreachable) as cause:
            return LevelOutcome(level, LevelResult.FAILED, str(cause))
        return LevelOutcome(
            level, LevelResult.PASSED, "the host went silent, and is back"
        )

    def _check_blocklist(self, level: Level) -> tuple[LevelResult, str]:
        """Check the level without a block, which a wrong address would make harmful."""
        (device,), timeout = level.devices, self.settings.agent_timeout
        try:
            ceph.check_rights(device, timeout)
            entry = ceph.view(device, (), timeout).entry
            stored = MarkStore(self.compute).read()
        except (agents.AgentFailed, Refused, Unreachable) as cause:
            return LevelResult.FAILED, str(cause)
        if entry is not Entry.NONE:
            return LevelResult.FAILED, f"{device.target.address} is {entry}"
        if trust.trusted(level, self._name, stored):
            return LevelResult.PASSED, "its guests have used this address in Ceph"
        return LevelResult.SKIPPED, "Ceph answers, but no guest has proven the address"

    def _test(self, level: Level, held: Collection[str]) -> None:
        timeout = self.settings.agent_timeout
        for device in level.devices:
            # We switch on only what we have switched off.
            if not agents.is_on(device, timeout):
                raise _TestFailed(f"{device.label} reads off while the host runs")
        calls = 2 * (1 + _SWITCH_ON_TRIES) * len(level.devices)
        waits = 3 * self.settings.guards.silence + self.boot_timeout
        self._pause.extend(calls * timeout + waits)
        self._check_empty(held)
        self._check_interrupted()
        try:
            with self._switched_off(level):
                self._await_silence()
        finally:
            # A device may have cut the power, and failed to confirm it.
            if self._may_be_down and not (self._left_off or self.interrupted.is_set()):
                self._await_return()

    @contextlib.contextmanager
    def _switched_off(self, level: Level) -> Iterator[None]:
        LOG.info("Switching off %s of %s.", level.label, self._name)
        self._may_be_down = True
        try:
            agents.switch_off(level, self.settings.agent_timeout)
            yield
        finally:
            self._switch_on(level)

    def _switch_on(self, level: Level) -> None:
        LOG.info("Switching on %s of %s.", level.label, self._name)
        causes = {}
        for device in level.devices:
            for _ in range(_SWITCH_ON_TRIES):
                try:
                    agents.switch_on(device, self.settings.agent_timeout)
                except agents.AgentFailed as cause:
                    causes[device.label] = f"switch {device.label} on by hand: {cause}"
                else:
                    causes.pop(device.label, None)
                    break
        if causes:
            self._left_off = True
            raise _TestFailed("; ".join(causes.values()))

    def _check_empty(self, held: Collection[str] = ()) -> None:
        """Raise if Nova, placement or the hypervisor knows a server on the host."""
        if servers := self.compute.servers_on(self._name):
            raise _TestFailed(f"it has servers ({len(servers)}); move them away first")
        if others := self._placement.consumers(self.host.provider).keys() - held:
            raise _TestFailed(
                f"placement has an allocation on it for {min(others)}, "
                "so a server may be on its way there"
            )
        guests = probe.guests(self._name, self.settings)
        self._lists_guests = guests is not None
        self._responded = self._lists_guests or probe.responds(
            self._name, self.settings
        )
        if guests:
            raise _TestFailed(f"its hypervisor runs the guest {min(guests)}")

    def _check_running(self) -> None:
        if self.host.recovery or not self.host.alive:
            raise _TestFailed("it is down, or is being recovered")
        if not self._responded:
            LOG.warning("The probe gets no answer, so only the heartbeat is watched.")
        LOG.info("Waiting for the heartbeat of %s.", self._name)
        if not self._await_heartbeats(2 * self.settings.guards.silence, lambda: True):
            raise _TestFailed("it has no heartbeat")

    def _await_silence(self) -> None:
        silence, stamp = self.settings.guards.silence, self._stamp()
        off = last_sign = clock.monotonic()
        while clock.monotonic() - last_sign < silence:
            self._wait_for_next_poll()
            previous, stamp = stamp, self._stamp()
            if stamp != previous or self._responds():
                last_sign = clock.monotonic()
            # If this is another host's device, that host is not yet being recovered.
            if last_sign - off > silence / 2:
                self._may_be_down = False
                raise _TestFailed(
                    "the host still answers, so this level switches another machine "
                    "or only a part of its power"
                )

    def _await_return(self) -> None:
        LOG.info("Waiting for %s to come back.", self._name)
        if not self._await_heartbeats(self.boot_timeout, self._hypervisor_is_back):
            raise _TestFailed(
                f"the power is on, but the host is not back after "
                f"{self.boot_timeout:g} s; it may be set to stay off after a power cut"
            )
        self._may_be_down = False

    def _await_heartbeats(self, timeout: float, ready: Callable[[], bool]) -> bool:
        """Return whether the host sends heartbeats, and is ready, within this time."""
        deadline, stamps = clock.monotonic() + timeout, set()
        while clock.monotonic() < deadline:
            # A boot takes long, and one failed poll says nothing about the host.
            with contextlib.suppress(Refused, Unreachable):
                stamps.add(self._stamp())
                if len(stamps) > _BEATS and ready():
                    return True
            self._wait_for_next_poll()
        return False

    def _stamp(self) -> str | None:
        for each in self.compute.services():
            if each.id == self.host.service.id:
                return each.stamp
        raise Unreachable(f"Nova's list of services leaves out {self._name}")

    def _responds(self) -> bool:
        return self._responded and probe.responds(self._name, self.settings)

    def _hypervisor_is_back(self) -> bool:
        if not self._lists_guests:
            return True
        return probe.guests(self._name, self.settings) is not None

    def _wait_for_next_poll(self) -> None:
        # A signal handler sets the event, and could wait for a lock that wait() holds.
        time.sleep(self.settings.watch_interval)
        self._check_interrupted()

    def _check_interrupted(self) -> None:
        if self.interrupted.is_set():
            raise _TestFailed("the test was interrupted")

    def _end_pause(self) -> None:
        """End our pause, unless the recovery service would then cut a boot short."""
        if not self._may_be_down:
            with contextlib.suppress(Refused, Unreachable):
                self._pause.end()
                return
        LOG.warning(
            "%s stays paused for a time. Once it is back, run: "
            "nova-uniserver resume %s",
            self._name,
            self._name,
        )


@dataclasses.dataclass
class _TestPause:
    """A pause of one host, which gives way to an operator's own."""

    mark_store: MarkStore
    host: str
    _ours: Until | None = None
    _theirs: Until | None = None

    def extend(self, seconds: float) -> None:
        """Make sure that the host stays paused for this long."""
        wanted, found = Until(round(clock.now() + seconds, 1)), self._read()
        if found != self._ours:
            self._theirs = found
        if not found or found.until < wanted.until:
            self._ours = wanted
            self.mark_store.write((Until, self.host, wanted))

    def end(self) -> None:
        """Put back what was there before, unless the pause has been changed since."""
        if self._ours and self._read() == self._ours:
            self.mark_store.write((Until, self.host, self._theirs))

    def _read(self) -> Until | None:
        return self.mark_store.read().pauses.get(self.host)


@contextlib.contextmanager
def _holding_all_room(placement: PlacementApi, provider: str) -> Iterator[set[str]]:
    """Allocate all of an empty host's memory, and yield the consumers that have it.

    No scheduler can then choose the host, though its service stays enabled. Raise
    Conflict if anything else has been allocated there first.
    """
    memory = placement.inventories(provider)[_MEMORY]
    room = memory.capacity
    pieces = {}
    while room >= memory.min_unit:
        size = min(room, memory.max_unit)
        pieces[marks.hold_consumer()] = size
        room -= size
    ended = threading.Event()

    def write(wanted: bool) -> None:
        now = clock.now()
        user = marks.hold_user(marks.HoldNote(now, now + _LEASE, marks.FENCE_TEST))
        claims = {}
        for consumer, size in pieces.items():
            old = placement.claim(consumer)
            resources = {provider: {_MEMORY: size}} if wanted else {}
            if wanted or old:
                generation = old.generation if old else None
                claims[consumer] = Claim(
                    resources, marks.HOLD_PROJECT, user, generation
                )
        if claims:
            holds.write(placement, claims)

    def renew() -> None:
        while not ended.wait(_LEASE / 4):
            with contextlib.suppress(Conflict, Refused, Unreachable):
                write(wanted=True)

    write(wanted=True)
    renewal = threading.Thread(target=renew, name="uniserver-hold", daemon=True)
    renewal.start()
    try:
        yield set(pieces)
    finally:
        ended.set()
        renewal.join()
        with contextlib.suppress(Conflict, Refused, Unreachable):
            write(wanted=False)
