"""The safety rules hold in generated fleets, wherever the service is killed.

The service's own watch, fence and mark store run on a model of Nova and the machines.
"""

import contextlib
import dataclasses
import itertools
import types

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nova_uniserver import clock, conf
from nova_uniserver.cloud.marks.aggregate import (
    MarkStore,
    Order,
    RecoveryStage,
    Trust,
    Until,
)
from nova_uniserver.cloud.service import COMPUTE, Service
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import guards, probes
from nova_uniserver.policy.recovery.fencing import Shutdown
from nova_uniserver.policy.recovery.guards import GuardSettings
from nova_uniserver.policy.recovery.probes import Reply
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.recovery.fencing import agents, early, fence
from nova_uniserver.recovery.fencing.devices import Level
from nova_uniserver.recovery.fencing.verification import PowerVerifier
from nova_uniserver.recovery.fencing.watch import Watch
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

DEFAULTS = conf.fencing.settings(conf.load())
POLL, SILENCE, SETTLE_TIME, SOUND_HOSTS = 10, 30, 20, 4
#: By fault, what the probe gets while the power is on. The heartbeat stops in each.
REPLIES = {
    "hangs": Reply.NONE,
    "loses_power": Reply.NONE,
    "reboots": Reply.NONE,
    "shuts_down": Reply.NONE,
    "loses_libvirt": Reply.REFUSAL,
    "loses_compute_service": Reply.ANSWER,
}
STUCK = Reason("storage_lost", "its guests are stuck")


class Killed(BaseException):
    pass


@dataclasses.dataclass
class Machine:
    fault: str | None = None
    #: A miswired one reads off whatever the power, and has never earned trust.
    device: str = "works"
    rack: str | None = None
    disabled: bool = False
    paused: bool = False
    ordered: bool = False
    #: What happens while it is probed, after the first decision.
    meanwhile: str | None = None
    on: bool = True
    beats: bool = True
    stamp: int = 0
    forced_down: bool = False

    @property
    def vouched(self):
        return self.ordered and self.fault == "loses_power"


MACHINES = st.builds(
    Machine,
    fault=st.sampled_from(["hangs", "hangs", *REPLIES]),
    device=st.sampled_from(["works", "works", "works", "miswired", "broken"]),
    rack=st.sampled_from([None, None, "r1", "r2"]),
    disabled=st.sampled_from([False, False, False, True]),
    paused=st.sampled_from([False, False, False, False, True]),
    ordered=st.sampled_from([False, False, True]),
    meanwhile=st.sampled_from([None, None, None, None, "pause", "heartbeat"]),
)
LIMITS = st.builds(
    GuardSettings,
    silence=st.just(SILENCE),
    settle_time=st.just(SETTLE_TIME),
    max_silent=st.sampled_from([3, 3, 1]),
    max_silent_share=st.just(0.5),
    max_fences_per_hour=st.sampled_from([5, 1, 2]),
)


class Cloud:
    """Stands in for the compute API, the nodes, the devices and the probe."""

    def __init__(self, faulty, limits, conductor_dies):
        machines = [*faulty, *[Machine()] * SOUND_HOSTS]
        self.machines = {
            f"h{n}": dataclasses.replace(m) for n, m in enumerate(machines)
        }
        self.settings = dataclasses.replace(DEFAULTS, guards=limits)
        self.conductor_dies, self.conductor_beats = conductor_dies, True
        self.conductor_stamp, self.queue_works = 0, True
        self.now, self.steps, self.kill_after = 0.0, [], None
        self.threads, self.watch = [], None
        self.aggregates = [
            {
                "id": number,
                "name": name,
                "hosts": [h for h, m in self.machines.items() if m.rack == name],
                "metadata": {"rack": name} if number else {},
            }
            for number, name in enumerate(["uniserver", "r1", "r2"])
        ]
        self.store = MarkStore(self, "rack")
        for host, machine in self.machines.items():
            if machine.device != "miswired":
                self.mark(Trust, host, Trust((host,)))
            if machine.paused:
                self.mark(Until, host, Until(1e10))

    def mark(self, *change):
        """Write as an operator, which is no step of the service."""
        steps, kill_after = self.steps, self.kill_after
        self.steps, self.kill_after = [], None
        self.store.write(change)
        self.steps, self.kill_after = steps, kill_after

    def step(self, *what):
        self.steps.append(what)
        if len(self.steps) == self.kill_after:
            raise Killed

    def hosts(self, step):
        return [host for name, host in self.steps if name == step]

    def call(self, method, path, body=None):
        if method == "GET":
            copies = [a | {"metadata": dict(a["metadata"])} for a in self.aggregates]
            return {"aggregates": copies}
        aggregate = self.aggregates[int(path.split("/")[2])]
        merged = aggregate["metadata"] | body["set_metadata"]["metadata"]
        aggregate["metadata"] = {key: text for key, text in merged.items() if text}
        return self.step("write", None)

    def services(self):
        stamp = str(self.conductor_stamp)
        return [
            *(Service(b, b, b, stamp, True, False, False) for b in guards.CONTROLLERS),
            *(
                Service(h, h, COMPUTE, str(m.stamp), True, m.disabled, m.forced_down)
                for h, m in self.machines.items()
            ),
        ]

    def servers_on(self, host):
        return [types.SimpleNamespace(running=True)]

    def force_down_by_host(self, service, down):
        machine = self.machines[service.host]
        assert not machine.on, "rule 1: its servers would run twice"
        assert machine.device == "works" or machine.vouched, "rule 9: no evidence"
        machine.forced_down, machine.stamp = down, machine.stamp + 1
        self.step("force down", service.host)

    def shutdown(self, host):
        clean = self.machines[host].fault in ("reboots", "shuts_down")
        return Shutdown.ANNOUNCED if clean else Shutdown.UNANNOUNCED

    def levels(self, host):
        device = types.SimpleNamespace(
            label=host,
            fingerprint=host,
            switches_power=True,
            hears_crash_kernel=False,
            blocklists=False,
        )
        return [Level((device,))]

    def answers_through_queue(self, host):
        return self.queue_works and self.machines[host].beats

    def switches(self, host):
        return self.levels(host)[0].devices

    def lost_hosts(self):
        found = self.machines.items()
        return {h: STUCK for h, m in found if m.fault == "loses_storage" and m.on}

    def still_lost(self, host):
        return host in self.lost_hosts()

    def responsive(self, hosts, *_):
        controller = Machine(on=self.conductor_beats)
        found = ((host, self.machines.get(host, controller)) for host in hosts)
        return [h for h, m in found if m.on and REPLIES.get(m.fault) is not Reply.NONE]

    def is_on(self, device, _):
        machine = self.machines[device.label]
        if machine.device == "broken":
            raise agents.AgentFailed("no answer")
        return machine.on and machine.device == "works"

    def switch(self, device, action, timeout):
        machine = self.machines[device.label]
        assert action == "off", "rule 8: no host is switched on"
        assert not machine.paused, "rule 8"
        if machine.fault == "loses_storage":
            machine.on = machine.beats = machine.device == "miswired"
        else:
            assert not machine.beats, "rule 8"
        assert machine.fault != "loses_compute_service", "rule 8: its guests work"
        if not (machine.ordered or machine.fault == "loses_storage"):
            assert machine.fault == "hangs" or not machine.on, "rule 8"
            assert not machine.disabled, "rule 8"
        if self.is_on(device, timeout):
            machine.on = False
        self.step("switch off", device.label)

    def replies(self, hosts, _):
        found = [self.machines[host] for host in hosts]
        replies = [
            Reply.NONE if not m.on else REPLIES.get(m.fault, Reply.ANSWER)
            for m in found
        ]
        suspect, event = found[0], found[0].meanwhile
        suspect.meanwhile = None
        if event == "pause":
            suspect.paused = True
            self.mark(Until, hosts[0], Until(1e10))
        elif event == "heartbeat" and suspect.on:
            suspect.fault, suspect.beats = None, True
            suspect.stamp += 1
        return [{probes.COMMAND: each} for each in replies]

    def tick(self):
        self.now += 0.001
        return self.now

    def thread(self, target, **_):
        return types.SimpleNamespace(start=lambda: self.threads.append(target))

    def start_service(self):
        store, limits = MarkStore(self, "rack"), self.settings.guards
        self.monitor = monitor = HeartbeatMonitor(
            self.services,
            store,
            limits,
            self.settings.report_interval,
            bool,
            lambda service: service.disabled,
            lambda _: False,
        )
        self.verifier = PowerVerifier(monitor, self, self, self.settings, list, None)
        evidence = self.verifier, types.SimpleNamespace(latest=0), self
        parts = (*evidence, Executor("The service", False), self.settings, list)
        own = fence.Fence(self, store, monitor, self, self, *parts)
        self.watch = Watch(own, list, list)
        self.threads = []

    def run(self, seconds):
        for _ in range(seconds // POLL):
            self.now += POLL
            self.conductor_stamp += self.conductor_beats
            for machine in self.machines.values():
                machine.stamp += machine.beats
            self.poll()

    def poll(self):
        try:
            self.watch.act(self.monitor.poll())
            while self.threads:
                self.threads.pop(0)()
        except Killed:
            self.start_service()

    def strike(self):
        self.conductor_beats = not self.conductor_dies
        for host, machine in self.machines.items():
            machine.beats = not machine.fault
            machine.on = machine.fault not in ("loses_power", "shuts_down")
            if machine.ordered:
                self.mark(Order, host, Order(str(machine.stamp), machine.vouched))


@contextlib.contextmanager
def modelled(cloud):
    """Start the service on the model, and yield the list of its events."""
    told, threads = [], types.SimpleNamespace(Thread=cloud.thread)
    with pytest.MonkeyPatch.context() as patch, events.listening(told.append):
        for owner, name, model in (
            (clock, "monotonic", cloud.tick),
            (clock, "now", cloud.tick),
            (agents, "is_on", cloud.is_on),
            (agents, "_switch", cloud.switch),
            (probe, "replies", cloud.replies),
            (probe, "responsive", cloud.responsive),
            (fence, "threading", threads),
            (early, "threading", threads),
        ):
            patch.setattr(owner, name, model)
        cloud.start_service()
        yield told
    # The service reports a failed assertion in its threads as a fault.
    assert not [each.sentence for each in told if each.kind is Kind.FAULT]


def play(faulty, limits, conductor_dies, kill_after=None):
    """Return the cloud once its faults have been dealt with."""
    cloud = Cloud(faulty, limits, conductor_dies)
    with modelled(cloud):
        cloud.run(2 * SETTLE_TIME)
        cloud.strike()
        cloud.kill_after = kill_after
        cloud.run(6 * SILENCE)
        check_each_evacuation_needs_a_new_reading(cloud)
    check_fleet_wide_trouble_stops_fences(cloud, faulty, limits)
    return cloud


def check_each_evacuation_needs_a_new_reading(cloud):
    """Rule 1, after somebody has switched the fenced hosts on again."""
    records = cloud.store.read().records.items()
    dead = {h: r for h, r in records if r.stage == RecoveryStage.OFF and not r.vouched}
    assert not cloud.verifier.unconfirmed_hosts(dead, dead)
    for host in dead:
        cloud.machines[host].on = True
    cloud.now += POLL
    assert cloud.verifier.unconfirmed_hosts(dead, dead).keys() == dead.keys()


def check_fleet_wide_trouble_stops_fences(cloud, faulty, limits):
    """Rule 5."""

    def domains(wanted):
        found = cloud.machines.items()
        return {m.rack or host for host, m in found if wanted(host, m)}

    switched = cloud.hosts("switch off")
    unordered = domains(lambda host, m: host in switched and not m.ordered)
    silent = domains(lambda _, m: m.fault and not (m.disabled or m.paused))
    if cloud.conductor_dies or len(silent) > limits.max_silent:
        assert not unordered
    assert len(unordered) <= limits.max_fences_per_hour


ROOMY = GuardSettings(SILENCE, SETTLE_TIME, 3, 0.5, 5)


@settings(max_examples=120)
@given(
    st.lists(MACHINES, min_size=1, max_size=4),
    LIMITS,
    st.sampled_from([False] * 5 + [True]),
)
@example([Machine("hangs", rack="r1"), Machine("hangs")], ROOMY, False)
@example([Machine("loses_power", "broken", ordered=True)], ROOMY, False)
@example([Machine("hangs")] * 3, GuardSettings(SILENCE, SETTLE_TIME, 3, 0.5, 2), False)
def test_a_successor_finishes_the_fences_within_the_rules(faulty, limits, outage):
    whole = play(faulty, limits, outage)
    for step in range(1, len(whole.steps) + 1):
        cloud = play(faulty, limits, outage, kill_after=step)
        # Rule 7: each host is forced down, and counted, once.
        forced, marks = cloud.hosts("force down"), cloud.store.read()
        assert sorted(forced) == sorted(whole.hosts("force down"))
        counted = [name.split(":")[0] for name in marks.fence_counts]
        assert len(counted) == len(set(counted))
        assert all(marks.records[host].stage == RecoveryStage.OFF for host in forced)


@pytest.mark.parametrize(
    ("fault", "ordered"),
    [
        *itertools.product(["hangs", "loses_power", "shuts_down"], [False, True]),
        ("loses_libvirt", True),
        ("reboots", True),
    ],
)
def test_a_host_that_no_guard_protects_is_forced_down(fault, ordered):
    cloud = play([Machine(fault, ordered=ordered)], ROOMY, conductor_dies=False)
    assert cloud.hosts("force down") == ["h0"]
