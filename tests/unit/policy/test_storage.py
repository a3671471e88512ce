"""A host's verdict on its guests, and on the latency of its disks."""

import random

import pytest

from nova_uniserver.policy.health import latency, storage
from nova_uniserver.policy.health.latency import Counters, DiskHistory
from nova_uniserver.policy.health.storage import GuestSample, GuestVerdict
from nova_uniserver.policy.migrations import EVACUATION, LIVE, Migration
from nova_uniserver.policy.repair.late_requests import ServerRecord

INTERVAL = 10
IDLE = GuestSample(True, 5)
WAITING = IDLE._replace(waiting=frozenset([("vda/0", 7)]))
BUSY = [IDLE._replace(completed=n) for n in range(5)]


def history(samples):
    """Return the history after these samples, the last of which is from the time 0."""
    guest = None
    for n, sample in enumerate(samples, 1 - len(samples)):
        guest = storage.follow(guest, sample, n * INTERVAL)
    return guest


@pytest.mark.parametrize(
    ("guests", "verdict"),
    [
        ([], "unknown"),
        ([[IDLE] * 99], "unknown"),
        ([[WAITING] * 2], "unknown"),
        ([[WAITING] * 3], "stuck"),
        ([[IDLE] * 9 + [WAITING]], "unknown"),
        ([[WAITING] * 3, [IDLE] * 3], "stuck"),
        (
            [[IDLE._replace(waiting=frozenset([("vda/0", n)])) for n in range(9)]],
            "unknown",
        ),
        ([[IDLE._replace(failed=True)]], "unknown"),
        ([[IDLE._replace(failed=True)] * 3], "stuck"),
        ([[each._replace(failed=True) for each in BUSY]], "working"),
        ([[GuestSample(True, blocked=n * INTERVAL) for n in range(3)]], "stuck"),
        ([[GuestSample(True)] * 9], "unknown"),
        ([[WAITING] * 5, BUSY], "working"),
        ([[WAITING] * 5, [GuestSample(boots_there=False)]], "working"),
        ([BUSY + [WAITING] * 4], "stuck"),
        ([[WAITING] * 5, [GuestSample(True, unread=True)] * 5], "unknown"),
        ([[WAITING] * 5, [WAITING._replace(completed=None, unread=True)] * 5], "stuck"),
    ],
)
def test_guests_are_stuck_only_on_evidence_and_if_none_works(guests, verdict):
    found = storage.judge_guests(list(map(history, guests)), 0, INTERVAL)
    assert found is GuestVerdict(verdict)


@pytest.mark.parametrize(
    ("was_lost", "guests", "lost"),
    [
        (False, [[IDLE] * 9], False),
        (False, [[WAITING] * 3], True),
        (False, [[IDLE._replace(failed=True)] * 3, BUSY], False),
        (True, [], True),
        (True, [BUSY], False),
    ],
)
def test_guests_decide_whether_silent_monitors_are_a_loss(was_lost, guests, lost):
    histories = list(map(history, guests))
    assert storage.volumes_lost(was_lost, histories, 0, INTERVAL) is lost


def test_monitors_count_as_replaced_only_after_long_and_undisturbed_work():
    busy, waiting = history(BUSY), history([WAITING])
    assert storage.monitors_replaced([busy], -70, INTERVAL)
    assert not storage.monitors_replaced([busy], -50, INTERVAL)
    assert not storage.monitors_replaced([busy, waiting], -70, INTERVAL)
    assert not storage.monitors_replaced([history([IDLE] * 9)], -70, INTERVAL)


def move(kind, status, source="a", destination="b"):
    return Migration(1, "id", kind, status, source, destination)


@pytest.mark.parametrize(
    ("server", "last", "forced_down", "code"),
    [
        (ServerRecord("a"), None, False, None),
        (ServerRecord("a"), move(LIVE, "completed", "b", "a"), False, None),
        (ServerRecord("a"), move(LIVE, "cancelled"), False, None),
        # It has been shelved since, and unshelved here.
        (ServerRecord("a", launched=9), move(LIVE, "completed"), False, None),
        (
            ServerRecord("a", launched=9),
            move(LIVE, "running"),
            False,
            "may_run_elsewhere",
        ),
        (ServerRecord("a"), None, True, "may_run_elsewhere"),
        (ServerRecord("b"), None, False, "may_run_elsewhere"),
        (None, None, False, "may_run_elsewhere"),
        (ServerRecord("a"), move(LIVE, "running"), False, "may_run_elsewhere"),
        (ServerRecord("a"), move(EVACUATION, "done"), False, "may_run_elsewhere"),
        (ServerRecord("a", None, "paused"), None, False, "not_meant_to_run"),
        (ServerRecord("a", None, "error"), None, False, "not_meant_to_run"),
        (ServerRecord("a", "pausing"), None, False, "not_meant_to_run"),
    ],
)
def test_a_guest_is_resumed_only_where_it_is_meant_to_run(
    server, last, forced_down, code
):
    obstacle = storage.resume_obstacle("a", server, last, forced_down=forced_down)
    assert (obstacle and obstacle.code) == code


class Disk:
    def __init__(self, windows=30):
        self.history, self._random = DiskHistory(), random.Random(1)
        self.run(windows)

    def run(self, windows, usual=4.0, tail=1, rate=100):
        """Return whether it was ever slow. Each fifth sample is `tail` times slower."""
        slow = False
        for _ in range(windows):
            window = []
            for n in range(60):
                each = (
                    usual * self._random.lognormvariate(0, 0.3) * (1 if n % 5 else tail)
                )
                after = Counters(10 * rate, round(10 * rate * each), 0, 0, 80 * rate)
                window += latency.samples(Counters(0, 0, 0, 0, 0), after, 10)
            self.history = latency.judge(self.history, window, 3)
            slow |= self.history.slow
        return slow


def test_a_sound_disk_is_never_slow():
    assert not Disk().run(300)


def test_a_lasting_tail_is_slow_until_it_ends_and_never_becomes_usual():
    disk = Disk()
    assert not disk.run(2, tail=8)
    assert disk.run(1, tail=8)
    disk.run(100, tail=8)
    assert disk.history.slow
    disk.run(3)
    assert not disk.history.slow


def test_short_spells_are_not_slow():
    disk = Disk()
    assert not any(disk.run(2, tail=20) or disk.run(1) for _ in range(9))


def test_another_load_has_a_history_of_its_own():
    disk = Disk()
    assert not disk.run(30, usual=40, rate=2000)
    assert disk.run(3, usual=40)


def test_a_short_history_and_a_tiny_rise_prove_nothing():
    assert not Disk(windows=1).run(9, usual=40)
    disk = Disk(windows=0)
    disk.run(30, usual=0.02)
    assert not disk.run(9, usual=0.2)


def test_a_counter_that_wraps_gives_no_sample():
    assert not latency.samples(
        Counters(0, 2**32 - 1, 0, 0, 0), Counters(99, 5, 0, 0, 9), 10
    )
