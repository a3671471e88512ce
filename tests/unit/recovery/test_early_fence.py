"""Fences before the silence has passed, with the default timings and any phases.

The service's own watch runs on the model of test_fence_safety, second by second.
"""

import dataclasses

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nova_uniserver.cloud.marks.aggregate import Trust
from nova_uniserver.reporting.events import Kind
from tests.unit.recovery.test_fence_safety import (
    ROOMY,
    SILENCE,
    Cloud,
    Machine,
    modelled,
)

BEAT, POLL = 10, 2
PHASES = st.lists(st.integers(0, BEAT - 1), min_size=12, max_size=12)
SPREAD = [0, 3, 6, 9, 1, 4, 7, 2, 5, 8, 0, 3]


class PhasedCloud(Cloud):
    """Each machine sends its heartbeat at a second of its own."""

    def __init__(self, machines, phases=SPREAD, limits=ROOMY):
        self._faults = [each.fault for each in machines]
        sound = [dataclasses.replace(each, fault=None) for each in machines]
        super().__init__([*sound, Machine(), Machine()], limits, conductor_dies=False)
        self.phases, self.paces = dict(zip(self.machines, phases, strict=False)), {}
        self.second = self.readings = 0

    def is_on(self, device, timeout):
        self.readings += 1
        return super().is_on(device, timeout)

    def start_service(self):
        super().start_service()

        def await_late(host):
            self.run(SILENCE // 2 + 2 * POLL)
            return self.monitor.late(host)

        self.monitor.await_late = await_late

    def run(self, seconds):
        for _ in range(seconds):
            self.now, self.second = self.now + 1, self.second + 1
            self.conductor_stamp += self.second % BEAT == 0 and self.conductor_beats
            for host, machine in self.machines.items():
                due = self.second % self.paces.get(host, BEAT) == self.phases[host]
                machine.stamp += due and machine.beats and self.queue_works
            if self.second % POLL == 0:
                self.poll()

    def fail(self):
        """Let the fleet become stable, and then give the machines their faults."""
        self.run(60)
        for machine, fault in zip(self.machines.values(), self._faults, strict=False):
            machine.fault = fault
        self.strike()
        for machine in self.machines.values():
            machine.beats |= machine.fault == "loses_storage"


def forced_down(cloud, seconds):
    with modelled(cloud):
        cloud.fail()
        cloud.run(seconds)
    return cloud.hosts("force down")


@settings(max_examples=30)
@given(PHASES)
def test_a_host_that_reads_off_is_fenced_before_it_is_silent(phases):
    cloud = PhasedCloud([Machine("loses_power")], phases)
    with modelled(cloud) as told:
        cloud.fail()
        cloud.run(2 * BEAT + POLL - (-phases[0] % BEAT) + POLL)
        assert cloud.hosts("force down") == ["h0"]
        assert not cloud.monitor.beating("h0")
        assert cloud.monitor.silent("h0")
        cloud.run(2 * SILENCE)
    assert cloud.hosts("force down") == ["h0"]
    said = [(each.kind, each.reason) for each in told]
    assert said == [(Kind.SILENT, "reads_off"), (Kind.FENCED, "power_off")]


@pytest.mark.parametrize(
    "machine",
    [
        Machine("hangs"),
        Machine("shuts_down"),
        Machine("loses_power", device="miswired"),
        Machine("loses_power", device="broken"),
        Machine("loses_power", paused=True),
        Machine("loses_power", disabled=True),
    ],
)
def test_without_evidence_or_against_a_guard_the_silence_is_awaited(machine):
    assert not forced_down(PhasedCloud([machine]), SILENCE - POLL)


@pytest.mark.parametrize("fault", ["loses_compute_service", "loses_libvirt"])
def test_the_probe_outweighs_a_device_that_was_rewired_after_it_earned_trust(fault):
    cloud = PhasedCloud([Machine(fault, device="miswired")])
    cloud.mark(Trust, "h0", Trust(("h0",)))
    assert not forced_down(cloud, 2 * SILENCE)
    assert cloud.readings


@settings(max_examples=40)
@given(
    PHASES, st.lists(st.sampled_from(["loses_power", "hangs"]), min_size=3, max_size=4)
)
@example([1, 0, 0, 0, 2, 3, 4, 5, 6, 7, 8, 9], ["loses_power"] * 3)
def test_no_host_is_fenced_when_too_many_die_with_it(phases, others):
    machines = [Machine(fault) for fault in ("loses_power", *others)]
    assert not forced_down(PhasedCloud(machines, phases), 2 * SILENCE)


@settings(max_examples=25)
@given(
    PHASES, st.integers(0, BEAT), st.sampled_from(["queue_works", "conductor_beats"])
)
@example([2, *[1] * 11], 1, "queue_works")
def test_no_fence_is_early_when_the_control_plane_dies_with_it(phases, moment, part):
    cloud = PhasedCloud([Machine("loses_power")], phases)
    with modelled(cloud) as told:
        cloud.run(moment)
        cloud.fail()
        setattr(cloud, part, False)
        cloud.run(2 * SILENCE)
    assert "reads_off" not in [each.reason for each in told]


def test_hosts_that_all_beat_at_one_moment_do_not_delay_the_fence():
    cloud = PhasedCloud([Machine("loses_power")], [0] * 12)
    assert forced_down(cloud, BEAT + 2 * POLL) == ["h0"]


def test_one_lost_heartbeat_does_not_delay_the_next_fence():
    cloud = PhasedCloud([Machine()], [0, *SPREAD])
    machine = cloud.machines["h0"]
    with modelled(cloud):
        cloud.run(60)
        for machine.beats in (False, True):
            cloud.run(BEAT)
        machine.fault, machine.beats, machine.on = "loses_power", False, False
        cloud.run(BEAT + 3 * POLL)
    assert cloud.hosts("force down") == ["h0"]


def test_the_hourly_limit_holds():
    limits = dataclasses.replace(ROOMY, max_fences_per_hour=1)
    cloud = PhasedCloud([Machine("loses_power")] * 2, limits=limits)
    assert len(forced_down(cloud, 2 * SILENCE)) == 1


def test_the_evacuations_wait_for_a_host_that_hung_at_the_same_moment():
    cloud = PhasedCloud([Machine("loses_power"), Machine("hangs")], [2, 0, *SPREAD])
    with modelled(cloud):
        cloud.fail()
        while "h1" not in cloud.hosts("force down"):
            assert cloud.second < 60 + 2 * SILENCE
            assert cloud.watch.more_expected() or not cloud.hosts("force down")
            cloud.run(1)
        assert cloud.hosts("force down") == ["h0", "h1"]
        assert not cloud.watch.more_expected()


@settings(max_examples=15)
@given(PHASES, st.integers(1, 12))
def test_no_device_is_read_while_all_hosts_are_healthy(phases, pace):
    cloud = PhasedCloud([Machine()], [0, *phases])
    cloud.paces["h0"] = pace
    with modelled(cloud):
        cloud.run(60)
        cloud.readings = 0
        cloud.run(120)
    assert not cloud.readings


@settings(max_examples=20)
@given(PHASES)
def test_a_short_outage_of_the_network_fences_nothing(phases):
    cloud = PhasedCloud([Machine("hangs")], phases)
    with modelled(cloud):
        cloud.fail()
        cloud.run(15)
        cloud.machines["h0"].fault, cloud.machines["h0"].beats = None, True
        cloud.run(2 * SILENCE)
    assert not cloud.steps


@pytest.mark.parametrize("disabled", [False, True])
def test_a_host_without_storage_is_fenced_and_not_taken_for_returned(disabled):
    cloud = PhasedCloud([Machine("loses_storage", disabled=disabled)])
    with modelled(cloud) as told:
        cloud.fail()
        cloud.run(POLL)
        assert cloud.hosts("force down") == ["h0"]
        for _ in range(SILENCE):
            assert not cloud.monitor.beating("h0")
            cloud.run(1)
    assert [each.kind for each in told] == [Kind.SILENT, Kind.FENCED]


def test_a_host_without_storage_is_not_evacuated_while_its_heartbeats_go_on():
    cloud = PhasedCloud([Machine("loses_storage", device="miswired")])
    cloud.mark(Trust, "h0", Trust(("h0",)))
    cloud.replies = lambda hosts, _: [{} for _ in hosts]
    with modelled(cloud) as told:
        cloud.fail()
        cloud.run(POLL)
    assert not cloud.hosts("force down")
    assert told[-1].kind is Kind.FENCE_FAILED


def test_a_host_without_storage_is_left_alone_while_it_is_paused():
    assert not forced_down(
        PhasedCloud([Machine("loses_storage", paused=True)]), SILENCE
    )


def test_a_host_whose_storage_returns_at_the_last_moment_is_not_fenced():
    cloud = PhasedCloud([Machine("loses_storage")])
    cloud.still_lost = lambda _: False
    assert not forced_down(cloud, SILENCE)
    assert cloud.machines["h0"].on
