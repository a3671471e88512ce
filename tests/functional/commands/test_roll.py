"""maintenance roll, with a program that leaves the reboots to the test."""

import contextlib
import re
from concurrent import futures

import pytest

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.rolls import RollStore, Runner
from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.recovery import roll
from nova_uniserver.status.roll import lease, runner
from nova_uniserver.status.roll.observation import Observer
from nova_uniserver.status.roll.program import StateFolder

SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$1" >>ran
while [ -e "hold-$1" ]; do sleep 0.1; done
[ ! -e "fail-$1" ]
"""


class Killed(BaseException):
    """No handler catches it."""


class Operator:
    def __init__(self, cluster, folder, pool):
        self.cluster, self.folder, self._pool = cluster, folder, pool
        self.program = folder / "patch it"
        self.program.write_text(SCRIPT)
        self.program.chmod(0o755)
        (folder / "ran").touch()

    @property
    def ran(self):
        return (self.folder / "ran").read_text().split()

    def words(self, *more, aggregate="all"):
        fixed = ("--aggregate", aggregate, "--exec", self.program, "--timeout", "90s")
        return "maintenance", "roll", *fixed, *more

    def roll(self, *more, **named):
        """Return the exit status, and each host's reason code or else its result."""
        status, rows = self.cluster.command(*self.words(*more, **named))
        if isinstance(rows, str):
            return status, rows
        return status, {row["host"]: row["code"] or row["result"] for row in rows}

    def begin(self, *more):
        return self._pool.submit(self.roll, *more)

    def await_program(self, host):
        wait_until(lambda: host in self.ran, f"the program for {host}", 90)

    def await_heartbeats(self, host):
        stamps = set()
        wait_until(
            lambda: (
                stamps.add(self.cluster.service(host)["updated_at"]) or len(stamps) > 4
            ),
            "heartbeats",
        )

    def in_maintenance(self):
        return set(self.cluster.marks().maintenance)


@pytest.fixture
def open_operator(open_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(runner, "INTERVAL", 0.3)
    monkeypatch.setattr(lease, "RENEWAL", 1)
    monkeypatch.setattr(lease, "LIFETIME", 3)
    with futures.ThreadPoolExecutor() as pool:

        def start(hosts, members=None, vcpus=8, options=None):
            cluster = open_cluster(hosts, options or {}, vcpus=vcpus)
            cluster.rack("all", *(members or cluster.machines))
            cluster.watch()
            return Operator(cluster, tmp_path, pool)

        yield start
        for each in tmp_path.glob("hold-*"):
            each.unlink()


def test_each_host_is_emptied_and_must_reboot_before_the_next(
    open_operator, monkeypatch
):
    operator = open_operator(2, "a")
    cluster, uptime = operator.cluster, ["93 days, 18:25"]
    server = cluster.boot(3, host="a")
    stock = cluster.add("stock", stock=True)
    cluster.rack("two", "a", "stock")
    monkeypatch.setattr(
        MachineDriver, "get_host_uptime", lambda _: f" 09:30:01 up {uptime[0]}, 1 user"
    )
    monkeypatch.setattr(roll, "_MINUTE", 1)
    rolling = operator.begin("--aggregate", "two")
    operator.await_program("a")
    assert not cluster.machines["a"].guests
    # Neither heartbeats nor a restart of the service prove a reboot.
    cluster.restart("a")
    operator.await_heartbeats("a")
    assert operator.in_maintenance() == {"a"}
    cluster.restart("a", reboot=True)
    operator.await_program("stock")
    operator.await_heartbeats("stock")
    assert operator.in_maintenance() == {"stock"}
    assert not stock.guests
    uptime[0] = "0 min"

    assert rolling.result() == (0, {"a": "done", "stock": "done"})
    assert not operator.in_maintenance()
    assert cluster.runs(server)
    cluster.assert_untouched(server)

    # After a finished roll, the same command begins a new one.
    rolling = operator.begin("--aggregate", "two", "--skip", "stock")
    wait_until(lambda: operator.ran == ["a", "stock", "a"], "the new roll", 90)
    cluster.restart("a", cleanly=False, reboot=True)
    assert rolling.result() == (1, {"a": "roll_unhealthy", "stock": "skipped"})
    assert operator.in_maintenance() == {"a"}


def test_the_calls_of_a_round_do_not_grow_with_the_servers(open_cluster):
    cluster = open_cluster(3)
    cluster.fill("a", 0)
    cluster.fill("b", 0)
    cluster.command("maintenance", "start", "a")

    def calls():
        start = len(cluster.endpoints.requests)
        seen = Observer(ComputeApi(cluster.admin.access), ())
        seen.refresh()
        assert seen.occupants(["a"])["a"][0]
        assert seen.room(["a"], ["b"]) == 1
        return sum(each[0] == "admin" for each in cluster.endpoints.requests[start:])

    few = calls()
    cluster.fill("b", 0, 0, 0, vcpus=1)
    assert calls() <= few


def test_it_stops_at_a_failure_and_a_second_run_resumes(open_operator):
    operator = open_operator(4)
    operator.cluster.command("maintenance", "start", "a", "--reason", "a bad DIMM")
    (operator.folder / "fail-c").touch()
    assert operator.roll("--no-reboot") == (
        1,
        {"a": "waiting", "b": "done", "c": "roll_program_failed", "d": "waiting"},
    )
    assert operator.in_maintenance() == {"a", "c"}

    (operator.folder / "fail-c").unlink()
    assert operator.roll("--no-reboot") == (
        1,
        {"a": "roll_not_ready", "b": "done", "c": "done", "d": "done"},
    )
    assert operator.ran == ["b", "c", "c", "d"]
    assert operator.in_maintenance() == {"a"}

    skipping = ("--skip", "a", "--skip", "b", "--skip", "c")
    assert operator.roll("--no-reboot", "--restart", *skipping)[0] == 0
    assert operator.ran == ["b", "c", "c", "d", "d"]
    assert list(RollStore(operator.cluster.admin).erase())


def test_the_program_never_runs_while_a_server_cannot_leave(open_operator):
    operator = open_operator(2, vcpus=2)
    servers = [operator.cluster.boot(3, 2, host=host) for host in "ab"]
    assert operator.roll() == (1, {"a": "roll_not_empty", "b": "waiting"})
    assert not operator.ran
    assert all(map(operator.cluster.runs, servers))


def test_an_operator_takes_a_maintenance_over_and_the_roll_leaves_it(open_operator):
    operator = open_operator(2, "a")
    cluster = operator.cluster
    cluster.boot(3, host="a")
    cluster.recovery.stop()
    rolling = operator.begin("--no-reboot")
    wait_until(operator.in_maintenance, "the roll's maintenance")
    status, (row,) = cluster.command("maintenance", "start", "a")
    assert (status, row["reason"]) == (0, "")
    assert rolling.result() == (1, {"a": "roll_maintenance_ended"})

    cluster.command("maintenance", "start", "a", "--reason", "roll of all")
    assert operator.roll("--no-reboot") == (1, {"a": "roll_maintenance_ended"})
    assert (operator.ran, operator.in_maintenance()) == ([], {"a"})


def test_a_host_whose_maintenance_has_ended_is_emptied_again(open_operator, capsys):
    operator = open_operator(2, "a")
    cluster, hold = operator.cluster, operator.folder / "hold-a"
    hold.touch()
    rolling = operator.begin()
    operator.await_program("a")
    status, message = cluster.command("maintenance", "start", "a", "--wait")
    assert (status, "roll" in message) == (1, True)
    cluster.command("maintenance", "end", "a")
    assert "a: a roll has started its program" in capsys.readouterr().err
    assert rolling.result() == (1, {"a": "roll_maintenance_ended"})

    server = cluster.boot(3, host="a")
    hold.unlink()
    store = RollStore(cluster.admin)
    (turn,) = store.read().turns_of("a")
    wait_until(lambda: StateFolder().state(turn.run)[1] == 0, "the program's end")
    rolling = operator.begin()
    wait_until(lambda: operator.ran == ["a", "a"], "the second program", 90)
    assert cluster.host(server) == "b"
    cluster.restart("a", reboot=True)
    assert rolling.result() == (0, {"a": "done"})


def test_a_server_that_starts_without_the_scheduler_is_seen(open_operator, monkeypatch):
    options = {"reclaim_instance_interval": 3600, "shelved_offload_time": -1}
    operator = open_operator(2, "a", options={"DEFAULT": options})
    cluster, run_program = operator.cluster, runner.Roll._run_program
    deleted, shelved = cluster.fill("a", 1, 1, vcpus=1)
    cluster.admin.call("DELETE", f"/servers/{deleted}")
    cluster.admin.act(shelved, "shelve")
    cluster.await_server(deleted, "SOFT_DELETED")
    cluster.await_server(shelved, "SHELVED")

    def restore_at_the_last_moment(*args):
        monkeypatch.setattr(runner.Roll, "_run_program", run_program)
        cluster.admin.act(deleted, "restore")
        run_program(*args)

    monkeypatch.setattr(runner.Roll, "_run_program", restore_at_the_last_moment)
    rolling = operator.begin()
    operator.await_program("a")
    assert cluster.host(deleted) == "b"
    cluster.recovery.stop()
    cluster.admin.act(shelved, "unshelve")
    assert rolling.result() == (1, {"a": "roll_not_empty"})


def test_a_kill_after_each_write_repeats_no_program(open_operator, monkeypatch):
    operator, dead, fatal = open_operator(2, "a"), [], set()
    call, start = ComputeApi.call, StateFolder.start

    def kill():
        dead.append(True)
        raise Killed

    def fatal_call(api, method, path, body=None):
        ours = api.access is operator.cluster.admin.access and method == "POST"
        if ours and dead:
            raise Killed
        answer = call(api, method, path, body)
        # Each kind of write is fatal once. Times and names differ from run to run.
        kind = re.sub(r"[\da-f.]", "", str(body))
        finished = "roll_host" in str(body) and "roll_runner" in str(body)
        if ours and kind not in fatal and not finished:
            fatal.add(kind)
            kill()
        return answer

    def fatal_start(*args):
        start(*args)
        kill()

    monkeypatch.setattr(ComputeApi, "call", fatal_call)
    monkeypatch.setattr(StateFolder, "start", fatal_start)
    result, runs = None, 0
    while not result:
        runs += 1
        assert runs < 20
        dead.clear()
        with contextlib.suppress(Killed):
            result = operator.roll("--no-reboot")
    assert result == (0, {"a": "done"})
    assert runs > 8
    assert operator.ran == ["a"]
    assert not operator.in_maintenance()


def test_a_second_roll_of_the_same_hosts_is_refused(open_operator, monkeypatch):
    operator = open_operator(2, "a")
    operator.cluster.rack("other", "a", "b")
    store = RollStore(operator.cluster.admin)
    (aggregate,) = (a for a in store.read().aggregates if a.name == "all")
    store.write_runner("dead", Runner(aggregate.uuid, "another machine"))
    (operator.folder / "hold-a").touch()
    rolling = operator.begin("--no-reboot")
    operator.await_program("a")
    status, message = operator.roll(aggregate="other")
    assert (status, type(message)) == (1, str)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_STATE_HOME", str(operator.folder / "elsewhere"))
        assert operator.roll() == (1, message)

    # As a roll does that takes over, because this one was suspended.
    def is_deposed():
        for name in store.read().runners():
            store.write_runner(name, None)
        return rolling.done()

    wait_until(is_deposed, "the roll to give way")
    assert rolling.result()[0] == 1
    (operator.folder / "hold-a").unlink()
    assert operator.roll("--no-reboot") == (0, {"a": "done"})
    assert operator.ran == ["a"]


def test_a_deadline_takes_more_hosts_but_only_within_the_room(open_operator, capsys):
    operator = open_operator(4, vcpus=2)
    servers = [operator.cluster.boot(3, 2, host=host) for host in "bd"]
    for host in "bc":
        (operator.folder / f"hold-{host}").touch()
    rolling = operator.begin("--no-reboot", "--by", "1s")
    operator.await_program("b")
    operator.await_program("c")
    assert operator.in_maintenance() == {"b", "c"}
    for host in "bc":
        (operator.folder / f"hold-{host}").unlink()
    assert rolling.result() == (0, dict.fromkeys("abcd", "done"))
    assert all(map(operator.cluster.runs, servers))
    said = capsys.readouterr().err
    assert said.index("deadline cannot be met") < said.index("a: done")
    assert "put off" not in said


def test_bad_input_changes_nothing(open_operator):
    operator = open_operator(1)
    for words, named in [
        (("--aggregate", "al"), "'all'"),
        (("--exec", "./missing"), "--exec"),
        (("--exec", ""), "--exec"),
        (("--by", "soon"), "--by"),
        (("--skip", "z"), "'z'"),
        (("--max-hosts", "2"), "--max-hosts"),
    ]:
        status, message = operator.roll(*words)
        assert status == 1
        assert named in message
    assert not RollStore(operator.cluster.admin).read().metadata
