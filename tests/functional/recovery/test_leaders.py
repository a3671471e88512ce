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
from tests.functional.recovery.cluster import SOON_DOWN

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


def recover_and_return(cluster, servers):
    cluster.die("a", cut=True)
    cluster.await_evacuation(*servers)
    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert cluster.fences() == {"a": 1}
    assert [cluster.evacuations(each) for each in servers] == [1, 1]
    assert len(cluster.marks().fence_counts) == 1
    cluster.await_true_allocations()


@releases.TOOZ
def test_two_services_see_one_death(open_cluster, tmp_path):
    cluster = open_cluster(2)
    servers = cluster.fill("a", 3, 0)
    pair = [cluster.watch(sharing(tmp_path)) for _ in range(2)]
    recover_and_return(cluster, servers)
    assert len(cluster.events_of(Kind.SILENT, host="a")) == 1
    assert sorted(each.leadership.active for each in pair) == [False, True]


def kill_leaders(cluster, directory, monkeypatch, steps):
    """Returns the steps that have yet to kill one."""
    options = sharing(directory)
    services = [cluster.watch(options) for _ in range(2)]
    left, operator = list(steps), threading.current_thread()

    def kill_the_leader():
        (leader,) = (each for each in services if each.leadership.active)
        # It writes nothing from here on, and its lock is free.
        leader._stopped = True
        services.remove(leader)
        services.append(cluster.start_recovery(options))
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
def test_the_leader_is_killed_after_each_step_in_turn(
    open_cluster, tmp_path, monkeypatch
):
    cluster = open_cluster(2)
    cluster.rack("r1", "a")
    servers = cluster.fill("a", 3, 0)
    left = kill_leaders(cluster, tmp_path, monkeypatch, STEPS)
    recover_and_return(cluster, servers)
    assert not left


@releases.TOOZ
def test_likewise_on_an_operators_word_and_without_room(
    open_cluster, tmp_path, monkeypatch
):
    cluster = open_cluster(
        2, SOON_DOWN | {"uniserver_fencing": {"max_silent": 0}}, vcpus=2
    )
    # A higher one would be drained as soon as its host is back.
    (server,), _ = cluster.fill("a", 1), cluster.fill("b", 3)
    write, force = (MarkStore, "write"), (ComputeApi, "force_down")
    down = ComputeApi, "force_down_by_host"
    steps = [
        write,
        down,
        (AllocationRepair, "repair_after_moves"),
        (ComputeApi, "reset_state"),
        force,
    ]
    left = kill_leaders(cluster, tmp_path, monkeypatch, steps)
    cluster.die("a")
    cluster.order("a", "--confirm-off")
    cluster.await_server(server, "ERROR")
    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert (cluster.status(server), cluster.copies(server)) == ("ACTIVE", ["a"])
    assert not (left or cluster.fences() or cluster.marks().orders)


@releases.TOOZ
def test_a_leader_that_has_lost_its_lock_unawares_does_nothing(
    open_cluster, tmp_path, monkeypatch
):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    leadership = cluster.watch(sharing(tmp_path)).leadership
    wait_until(lambda: leadership.active, "a leader")
    frozen = threading.Event()

    def keep_the_role(*args):
        frozen.set()
        return True

    with monkeypatch.context() as patch:
        patch.setattr(leadership, "_try", keep_the_role)
        assert frozen.wait(60)
        leadership._lock.release()
        cluster.die("a")
        cluster.await_silence("a")
        assert leadership.active
        cluster.assert_untouched(server)
    cluster.await_evacuation(server)
