"""The pace controller steers simulated rolls."""

import dataclasses
import random

import pytest

from nova_uniserver.policy.recovery import pace


@dataclasses.dataclass
class Run:
    ended: int = 0
    warned: int | None = None
    #: The hosts that were out, after each start.
    out: list[int] = dataclasses.field(default_factory=list)


def simulate(seconds, deadline, room):
    """Roll hosts that take these times, and ask the controller each second."""
    waiting, under_way, durations, run = list(seconds), [], [], Run()
    while waiting or under_way:
        now = run.ended
        ages = [now - began for began, _ in under_way]
        work = pace.Workload(len(waiting), ages, durations)
        chosen = pace.choose(work, deadline - now, room)
        if chosen.late and run.warned is None:
            run.warned = now
        while waiting and len(under_way) < chosen.at_once:
            under_way.append((now, waiting.pop(0)))
            run.out.append(len(under_way))
        run.ended += 1
        durations += [took for began, took in under_way if began + took <= run.ended]
        under_way = [each for each in under_way if sum(each) > run.ended]
    return run


@pytest.mark.parametrize("seed", range(30))
def test_a_deadline_that_the_room_allows_is_met(seed):
    chance = random.Random(seed)
    hosts, room = chance.randint(2, 25), chance.randint(1, 6)
    seconds = [chance.randint(18, 22) for _ in range(hosts)]
    deadline = 22 * (1 + -(-(hosts - 1) // room)) * chance.uniform(1.05, 2)
    run = simulate(seconds, deadline, room)
    assert run.ended <= deadline
    assert run.warned is None
    assert max(run.out) <= room


@pytest.mark.parametrize("seed", range(30))
def test_it_never_exceeds_the_room(seed):
    chance = random.Random(seed)
    times = [[chance.uniform(0, 99) for _ in range(chance.randrange(5))] for _ in "ab"]
    work, room = pace.Workload(chance.randrange(40), *times), chance.randrange(5)
    chosen = pace.choose(work, chance.uniform(-50, 300), room)
    assert min(room, 1) <= chosen.at_once <= room


def test_with_time_to_spare_it_takes_one_host_at_a_time():
    assert set(simulate([10] * 10, 200, 5).out) == {1}


def test_the_first_host_goes_alone_however_late_it_is():
    assert simulate([10] * 9, 1, 4).out[:5] == [1, 1, 2, 3, 4]


def test_it_takes_more_hosts_when_they_slow_down():
    run = simulate([10] * 4 + [30] * 16, 300, 6)
    assert run.out[:4] == [1] * 4
    assert max(run.out) > 1
    assert run.ended <= 300


def test_it_takes_fewer_hosts_when_they_speed_up():
    run = simulate([60] + [10] * 24, 400, 8)
    assert max(run.out) >= 4
    assert run.out[-3:] == [1] * 3


def test_it_warns_before_the_first_host_is_done():
    run = simulate([60] * 21, 200, 2)
    assert run.warned <= 21
    assert max(run.out) == 2
