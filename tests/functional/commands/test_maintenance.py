"""maintenance start, end and list, with the recovery service and the scheduler."""

import pytest

from nova_uniserver.cli import maintenance as cli
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.recovery import maintenance as policy
from nova_uniserver.reporting.events import Kind
from nova_uniserver.status import maintenance
from tests.functional.commands.test_fleet import calls, rows


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(cli, "INTERVAL", 0.3)
    monkeypatch.setattr(policy, "AFTERMATH", 2)


def start(cluster, *words):
    return cluster.command("maintenance", "start", *words)


def empty(cluster, *words):
    status, found = start(cluster, *words, "--wait")
    assert status == 0, (found, cluster.story())
    assert {each["stage"] for each in found} == {"empty"}
    return found


def plan(cluster, *words):
    status, found = start(cluster, *words, "--dry-run")
    return status, {r["server"]: (r["outcome"], r["destination"]) for r in found}


def await_end(cluster):
    wait_until(lambda: not cluster.marks().maintenance_ends, "the end's mark to go", 90)


def test_a_stock_host_is_emptied_by_priority_and_gets_its_servers_back(open_cluster):
    cluster = open_cluster(2)
    cluster.add("stock", stock=True)
    low, stopped, high, moved = cluster.fill("stock", 0, 1, 3, 2, vcpus=1)
    cluster.admin.act(stopped, "os-stop")
    cluster.await_server(stopped, "SHUTOFF")
    cluster.watch()
    status, planned = plan(cluster, "stock")
    assert (status, list(planned)) == (0, [high, moved, stopped, low])
    assert planned[stopped][0] == "cold-migrated"
    assert not (cluster.marks().maintenance or cluster.migrations())

    (row,) = empty(cluster, "stock", "--reason", "=new <b>BIOS")
    assert (row["moved"], row["remaining"], row["reason"]) == (4, 0, "=new <b>BIOS")
    assert [m["instance_uuid"] for m in cluster.migrations()] == list(planned)
    assert cluster.status(stopped) == "SHUTOFF"
    assert rows(cluster, "maintenance", "list") == [row]
    assert cluster.service("stock")["status"] == "enabled"
    assert cluster.refuses(3, host="stock")
    listed = {each["host"]: each for each in rows(cluster, "host", "list")}
    assert (bool(listed["stock"]["maintenance"]), listed["a"]["maintenance"]) == (
        1,
        None,
    )
    assert rows(cluster, "host", "show", "stock")["drain"] == {"moved": 4}

    # Where an operator has put a server, it stays.
    cluster.live_migrate(moved)
    wait_until(lambda: cluster.statuses(moved) == ["completed"] * 2, "the move")
    ended = rows(cluster, "maintenance", "end", "stock", "--return")
    assert [each["ended"] for each in ended] == ["stock"]
    await_end(cluster)
    home = {s for s in planned if cluster.host(s) == "stock"}
    assert home == {low, stopped, high}, cluster.story()
    assert (cluster.status(stopped), len(cluster.migrations())) == ("SHUTOFF", 8)
    assert rows(cluster, "maintenance", "list") == []
    cluster.boot(3, host="stock")


def test_nobody_is_evicted_unless_asked(open_cluster, capsys):
    cluster = open_cluster(2, vcpus=4)
    high = cluster.boot(3, 4, host="a")
    victim = cluster.boot(0, 4, host="b")
    cluster.watch()
    assert plan(cluster, "a") == (1, {high: ("stranded", None)})
    evicting = {high: ("live-migrated", "b"), victim: ("evicted", None)}
    assert plan(cluster, "a", "--evict") == (0, evicting)

    status, (row,) = start(cluster, "a", "--wait")
    (stuck,) = row["stranded"]
    assert (status, row["stage"], stuck["server"]) == (1, "blocked", high)
    assert f"({high}) has not left: {stuck['reason']}" in capsys.readouterr().err
    assert not (cluster.evicted() or cluster.events_of(Kind.STRANDED))

    empty(cluster, "a", "--evict")
    assert (cluster.host(high), cluster.evicted()) == ("b", {victim})
    cluster.await_heartbeat_polls(3)
    assert cluster.actions(victim)[-1] != "unshelve"
    rows(cluster, "maintenance", "end", "a")
    cluster.await_server(victim, "ACTIVE")
    assert (cluster.host(victim), cluster.host(high)) == ("a", "b")


def test_only_a_host_that_dies_with_servers_is_fenced(open_cluster):
    cluster = open_cluster(5, vcpus=4)
    locked = cluster.boot(3, host="a")
    cluster.admin.act(locked, "lock")
    cluster.watch({"uniserver_drain": {"migrate_locked": False}})
    empty(cluster, "b", "c", "d")
    rows(cluster, "maintenance", "start", "a")
    cluster.await_event(Kind.MAINTENANCE, reason="locked", server=locked)

    # Three of five would be trouble of the whole fleet, if they counted.
    cluster.die("b", "c", "d")
    cluster.await_silence("b", "c", "d")
    rows(cluster, "maintenance", "end", "b")
    cluster.await_heartbeat_polls(5)
    cluster.assert_untouched(locked)
    cluster.die("a", cut=True)
    assert cluster.await_evacuation(locked) == "e"
    assert set(cluster.fences()) == {"a"}

    cluster.power_on("b").join()
    await_end(cluster)
    cluster.boot(0, host="b")
    assert set(cluster.fences()) == {"a"}


def test_each_successor_goes_on_and_a_group_stays_together(open_cluster):
    cluster = open_cluster(3)
    hints = {"group": cluster.group("affinity")}
    group = [cluster.boot(each, host="a", hints=hints) for each in (3, 0)]
    stopped = cluster.boot(2, host="a")
    cluster.admin.act(stopped, "os-stop")
    cluster.await_server(stopped, "SHUTOFF")

    def replace_the_service_at(*counts):
        for count in counts:
            wait_until(lambda n=count: len(cluster.migrations()) >= n, "a request", 90)
            cluster.recovery.stop()
            cluster.watch()

    cluster.watch()
    rows(cluster, "maintenance", "start", "a")
    replace_the_service_at(1, 2, 3)
    empty(cluster, "a")
    assert len(set(map(cluster.host, group))) == 1
    rows(cluster, "maintenance", "end", "a", "--return")
    replace_the_service_at(4, 5, 6)
    await_end(cluster)
    assert {cluster.host(each) for each in (*group, stopped)} == {"a"}, cluster.story()
    assert [cluster.statuses(each) for each in (*group, stopped)] == [
        *[["completed"] * 2] * 2,
        ["confirmed"] * 2,
    ]
    cluster.await_true_allocations()


def test_a_group_whose_return_is_interrupted_follows_as_a_return(open_cluster):
    cluster = open_cluster(2)
    away = cluster.machines["b"]
    hints = {"group": cluster.group("affinity")}
    first, second = [cluster.boot(each, host="a", hints=hints) for each in (3, 2)]
    cluster.watch()
    empty(cluster, "a")
    away.restless.add(first)
    rows(cluster, "maintenance", "end", "a", "--return")
    wait_until(lambda: first in away.copying, "the first member's return", 90)
    cluster.recovery.stop()
    away.end_migration(first, completed=True)
    wait_until(lambda: cluster.host(first) == "a", "its arrival")
    rows(cluster, "maintenance", "end", "a")
    rows(cluster, "pause", "a", "--for", "1h")

    cluster.watch()
    await_end(cluster)
    assert cluster.host(second) == "a", cluster.story()
    reasons = {each.reason for each in cluster.events_of(Kind.MIGRATING)}
    assert "group_leaves" not in reasons


def test_without_a_recovery_service(open_cluster, capsys, monkeypatch):
    monkeypatch.setattr(cli, "PATIENCE", 1)
    cluster = open_cluster(0)
    for name in "ab":
        cluster.add(name, stock=True, vcpus=32)
    for words, cause in {
        ("start", "a", "bb"): "'b'",
        ("start", "a", "--reason", "x" * 200): "too long",
        ("end", "a"): "not in maintenance",
    }.items():
        status, message = cluster.command("maintenance", *words)
        assert (status, cause in message) == (1, True)
    assert not cluster.marks().maintenance

    def count_calls():
        counts = [len(calls(cluster, "maintenance", "start", "a", "--dry-run"))]
        for words in (("start", "a"), ("list",), ("end", "a", "--return")):
            counts.append(len(calls(cluster, "maintenance", *words)))
        rows(cluster, "maintenance", "end", "a")
        return counts

    cluster.command("pause", "b", "--for", "1s")
    cluster.fill("a", *[1] * 5, vcpus=1)
    cluster.boot(1, host="b")
    few = count_calls()
    for host in "aab":
        cluster.boot(1, host=host)
    assert count_calls() == few

    capsys.readouterr()
    status, (row,) = start(cluster, "a", "--wait")
    assert (status, row["stage"], row["remaining"]) == (1, "emptying", 7)
    assert "no recovery service" in capsys.readouterr().err
    rows(cluster, "uninstall")
    assert not cluster.marks().maintenance
    cluster.boot(1, host="a")


def test_a_host_is_not_empty_while_a_server_can_still_arrive(open_cluster, monkeypatch):
    cluster = open_cluster(2)
    resized, incoming = cluster.boot(1, host="a"), cluster.boot(1, host="b")
    cluster.admin.act(resized, "migrate")
    cluster.await_server(resized, "VERIFY_RESIZE")
    cluster.machines["b"].restless.add(incoming)
    cluster.live_migrate(incoming)
    wait_until(lambda: incoming in cluster.machines["b"].copying, "the copy")
    monkeypatch.setattr(maintenance, "SETTLE_TIME", 0)

    def stage():
        (row,) = rows(cluster, "maintenance", "start", "a")
        return row["stage"], [each["server"] for each in row["stranded"]]

    assert stage() == ("blocked", [resized])
    cluster.admin.act(resized, "confirmResize")
    cluster.await_server(resized, "ACTIVE")
    assert stage() == ("emptying", [])
    cluster.machines["b"].end_migration(incoming, completed=False)
    wait_until(lambda: stage() == ("empty", []), "the host to be empty")
