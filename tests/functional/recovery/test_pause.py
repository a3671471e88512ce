"""Hosts, the scheduler and the recovery service obey a pause."""

from nova_uniserver.reporting.events import Kind


def test_a_drain_waits_for_resume(cluster):
    server = cluster.boot(3, host="a")
    status, rows = cluster.command("pause", "a", "--for", "2H")
    assert (status, [row["paused"] for row in rows]) == (0, ["a"])
    cluster.start_drains()
    cluster.make_unreliable("a")
    cluster.await_event(Kind.WAITING, reason="host_paused", server=server)
    assert not cluster.migrations(server)

    assert cluster.command("resume") == (0, rows)
    assert cluster.command("resume", "a") == (0, [])
    cluster.await_move(server)


def test_nobody_is_evicted(open_cluster):
    cluster = open_cluster(2, vcpus=2)
    cluster.fill("a", 0)
    (second,) = cluster.fill("b", 1)
    cluster.command("pause")
    assert cluster.refuses(3, 2)
    assert cluster.events_of(Kind.NO_ROOM, reason="fleet_paused")

    cluster.command("resume")
    cluster.command("pause", "a")
    cluster.boot(3, 2)
    assert cluster.evicted() == {second}


def test_a_fence_waits_until_the_pause_expires(cluster):
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.command("pause", "--for", "1d")
    cluster.die("a")
    cluster.await_event(Kind.UNFENCED, reason="host_paused", host="a")
    cluster.assert_untouched(server)
    cluster.command("pause", "--for", "1s")
    cluster.await_evacuation(server)


def test_a_bad_command_gets_one_line_and_changes_nothing(open_cluster):
    cluster = open_cluster(0)
    cluster.add("node1")
    for words, cause in [
        (["pause", "node2"], "did you mean 'node1'"),
        (["pause", "--for", "10"], "such as 30m"),
        (["pause", "--for", "31d"], "from 1s to 30d"),
        (["resume", "node2"], "did you mean 'node1'"),
        (["host", "recover", "node1", "--confirm-off"], "is still up"),
    ]:
        status, message = cluster.command(*words)
        assert status == 1
        assert cause in message
    assert cluster.admin.call("GET", "/os-aggregates")["aggregates"] == []
