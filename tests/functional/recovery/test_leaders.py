"""Two recovery services share a lock, and the active one is killed."""

import threading

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Deposed
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.recovery.fencing.fence import Fence
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.recovery.ward import SOON_DOWN

# The owner and the name of each step. The writes mark it as off, and as returning.
STEPS = [
    (Fence, "_mark"),
    (agents, "switch_off"),
    (MarkStore, "quarantine"),
    (MarkStore, "write"),
    (ComputeApi, "force_down_by_host"),
    (ComputeApi, "evacuate"),
    (ComputeApi, "evacuate"),
    (MarkStore, "write"),
    (ComputeApi, "force_down"),
]


def sharing(directory):
    return {"uniserver_recovery": {"coordination_url": f"file://{directory}"}}


def recover_and_return(ward, servers):
    ward.die("a", cut=True)
    ward.await_rescue(*servers)
    ward.power_on("a")
    ward.await_rejoined("a")
    assert ward.fences() == {"a": 1}
    assert [ward.evacuations(each) for each in servers] == [1, 1]
    assert len(ward.marks().tallies) == 1
    ward.await_true_allocations()


@releases.TOOZ
def test_two_services_see_one_death(open_ward, tmp_path):
    ward = open_ward(2)
    servers = ward.fill("a", 3, 0)
    pair = [ward.watch(sharing(tmp_path)) for _ in range(2)]
    recover_and_return(ward, servers)
    assert len(ward.told(Kind.SILENT, host="a")) == 1
    assert sorted(each.leadership.active for each in pair) == [False, True]


def kill_leaders(ward, directory, monkeypatch, steps):
    """Returns the steps that have yet to kill one."""
    options = sharing(directory)
    services = [ward.watch(options) for _ in range(2)]
    left, operator = list(steps), threading.current_thread()

    def kill_the_leader():
        (leader,) = (each for each in services if each.leadership.active)
        # It writes nothing from here on, and its lock is free.
        leader._stopped = True
        services.remove(leader)
        services.append(ward.start_recovery(options))
        threading.Thread(target=leader.stop).start()

    def killing(step):
        original = getattr(*step)

        def run_then_die(*args):
            result = original(*args)
            by_operator = threading.current_thread() is operator
            if by_operator or left[:1] != [step]:
                return result
            del left[0]
            kill_the_leader()
            raise Deposed

        return run_then_die

    for step in set(steps):
        monkeypatch.setattr(*step, killing(step))
    return left


@releases.TOOZ
def test_the_leader_is_killed_after_each_step_in_turn(open_ward, tmp_path, monkeypatch):
    ward = open_ward(2)
    ward.rack("r1", "a")
    servers = ward.fill("a", 3, 0)
    left = kill_leaders(ward, tmp_path, monkeypatch, STEPS)
    recover_and_return(ward, servers)
    assert not left


@releases.TOOZ
def test_likewise_on_an_operators_word_and_without_room(
    open_ward, tmp_path, monkeypatch
):
    ward = open_ward(2, SOON_DOWN | {"uniserver_fencing": {"max_silent": 0}}, vcpus=2)
    # A higher one would be drained as soon as its host is back.
    (server,), _ = ward.fill("a", 1), ward.fill("b", 3)
    write, force = (MarkStore, "write"), (ComputeApi, "force_down")
    down = ComputeApi, "force_down_by_host"
    steps = [
        write,
        down,
        (AllocationRepair, "settle"),
        (ComputeApi, "reset_state"),
        force,
    ]
    left = kill_leaders(ward, tmp_path, monkeypatch, steps)
    ward.die("a")
    ward.order("a", "--confirm-off")
    ward.await_server(server, "ERROR")
    ward.power_on("a")
    ward.await_rejoined("a")
    assert (ward.status(server), ward.copies(server)) == ("ACTIVE", ["a"])
    assert not (left or ward.fences() or ward.marks().orders)


@releases.TOOZ
def test_a_leader_that_has_lost_its_lock_unawares_does_nothing(
    open_ward, tmp_path, monkeypatch
):
    ward = open_ward(2)
    server = ward.boot(3, host="a")
    leadership = ward.watch(sharing(tmp_path)).leadership
    wait_until(lambda: leadership.active, "a leader")
    frozen = threading.Event()

    def keep_the_role(*args):
        frozen.set()
        return True

    with monkeypatch.context() as patch:
        patch.setattr(leadership, "_try", keep_the_role)
        assert frozen.wait(60)
        leadership._lock.release()
        ward.die("a")
        ward.await_silence("a")
        assert leadership.active
        ward.assert_untouched(server)
    ward.await_rescue(server)
