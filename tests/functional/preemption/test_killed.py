"""The scheduler is killed after each step of an eviction, or the victim's host is."""

import threading

import oslo_messaging
import pytest
from nova.compute import utils

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.holds import Hold
from nova_uniserver.compat import abilities
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.preemption import eviction
from nova_uniserver.scheduler.preemption.eviction import Eviction
from nova_uniserver.scheduler.preemption.preemptor import Preemptor
from tests.functional import releases
from tests.functional.machine import MachineDriver

# The owner and the name of each step, and which of its calls is meant.
STEPS = {
    "hold": (Hold, "take", 1),
    "record": (Eviction, "record", 1),
    "first shelve": (ComputeApi, "shelve", 1),
    "second shelve": (ComputeApi, "shelve", 2),
    "offload": (ComputeApi, "offload", 1),
    "wait": (eviction, "await_removals", 1),
    "hand-over": (Hold, "hand_over", 1),
}


def options(step):
    """A hold must expire soon, but not before a slow machine has reached the step."""
    seconds = {"offload": 40, "wait": 40, "hand-over": 600}.get(step, 15)
    return {"DEFAULT": {releases.RPC_TIMEOUT: seconds, "shelved_offload_time": -1}}


class Killed(BaseException):
    """No handler of ours or Nova's catches it, so nothing is tidied up."""


@pytest.fixture
def kill_after(monkeypatch):
    place = Preemptor.place

    def never_answer(*args):
        try:
            return place(*args)
        except Killed:
            if not abilities.CLAIMS:
                # Its holds were in its memory.
                claims = args[0].deps.nova.placement_client
                claims.__init__(claims._client)
            # It is what the conductor gets from the queue when its callee has died.
            raise oslo_messaging.MessagingTimeout("No reply") from None

    monkeypatch.setattr(Preemptor, "place", never_answer)

    def arrange(step):
        owner, name, last = STEPS[step]
        original, calls, killed = getattr(owner, name), [], threading.Event()

        def run_then_die(*args):
            result = original(*args)
            calls.append(args)
            if len(calls) == last:
                killed.set()
                raise Killed
            return result

        monkeypatch.setattr(owner, name, run_then_die)
        return killed

    return arrange


def assert_all_is_well(site, servers):
    wait_until(lambda: all(map(site.runs, servers)), "every server to run")
    for server in servers:
        site.await_server(server, "ACTIVE")
    site.await_true_allocations()
    assert all(site.actions(server).count("shelve") <= 1 for server in servers)


@pytest.mark.parametrize("step", STEPS)
def test_during_a_boot(small, kill_after, step):
    site = small(options=options(step))
    victims = site.fill("a", 0, 1, vcpus=1)
    killed = kill_after(step)
    server = site.admin.request("newcomer", site.admin.flavor(3, 4))
    assert killed.wait(60)
    if abilities.CLAIMS:
        site.start_recovery()
        site.await_server(server, "ERROR")
    else:
        # The conductor asks again, and may find the room that has been made.
        status = site.admin.await_idle(server)["status"]
        room = step in ("wait", "hand-over")
        assert status in (("ACTIVE",) if room else ("ACTIVE", "ERROR"))
        assert (status == "ACTIVE") == site.runs(server)
        assert not (site.runs(server) and any(map(site.runs, victims)))
        site.delete(server)
        site.start_recovery()
    assert_all_is_well(site, victims)


@pytest.mark.parametrize("step", ["hold", "hand-over"])
def test_during_a_drain(small, kill_after, step):
    # The drain tries again before the victim is due.
    site = small(2, options(step) | {"uniserver_recovery": {"restore_delay": 10}})
    (server,), (victim,) = site.fill("a", 3, vcpus=4), site.fill("b", 0, vcpus=4)
    killed = kill_after(step)
    site.start_recovery()
    site.make_unreliable("a")
    assert killed.wait(60)
    assert site.await_move(server) == "b"
    assert_all_is_well(site, [server, victim])


def test_a_drain_whose_room_has_gone_back_to_the_victim(small, kill_after):
    site = small(2, options("hand-over"), retry_interval=5)
    (server,), (victim,) = site.fill("a", 3, vcpus=4), site.fill("b", 0, vcpus=4)
    killed = kill_after("hand-over")
    never_again = {"retry_interval": 3600, "max_retry_interval": 3600}
    recovery = site.start_drains({"uniserver_drain": never_again})
    site.make_unreliable("a")
    assert killed.wait(60)
    site.await_server(victim, "ACTIVE")
    site.await_true_allocations()
    recovery.stop()
    site.start_drains()
    assert site.await_move(server) == "b"


@releases.CLAIMS
def test_during_an_evacuation(small, kill_after):
    site = small(2, options("hand-over"))
    (server,), (victim,) = site.fill("a", 3, vcpus=4), site.fill("b", 0, vcpus=4)
    site.stop(site.machines["a"])
    site.set_service("a", forced_down=True)
    killed = kill_after("hand-over")
    site.admin.act(server, "evacuate", {})
    assert killed.wait(60)
    site.start_recovery()
    site.await_event(Kind.REPAIRED, reason="claim_unused", server=server)
    assert_all_is_well(site, [victim])


@pytest.mark.parametrize(
    ("step", "sequel"), [("snapshot", "reboot"), ("destroy", "unshelve")]
)
def test_the_victims_compute_service_is_killed(small, monkeypatch, step, sequel):
    site = small(timeout=4)
    (victim,) = site.fill("a", 0, vcpus=4)
    report, killed = utils.EventReporter.__exit__, threading.Event()

    def die(*args, **kwargs):
        raise Killed

    def report_unless_killed(reporter, kind, *rest):
        return killed.set() if kind is Killed else report(reporter, kind, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(MachineDriver, step, die)
        patch.setattr(utils.EventReporter, "__exit__", report_unless_killed)
        assert site.refuses(3)
        assert killed.wait(60)
    site.restart("a", cleanly=False)
    site.start_recovery()
    assert_all_is_well(site, [victim])
    assert site.actions(victim)[-1] == sequel


@releases.CLAIMS
def test_a_hold_that_has_not_expired_is_left_alone(small):
    site = small()
    (victim,) = site.fill("a", 0, vcpus=4)
    site.machines["a"].slow_disks.add(victim)
    server = site.admin.request("newcomer", site.admin.flavor(3, 4))
    site.await_event(Kind.EVICTING)
    site.start_recovery()
    site.await_hold_reads(1)
    site.machines["a"].calm_down()
    site.await_server(server, "ACTIVE")
    assert not site.events_of(Kind.REPAIRED)
