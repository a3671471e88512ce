"""Hosts, the scheduler and the recovery service obey a pause."""

from nova_uniserver.reporting.events import Kind


def test_a_drain_waits_for_resume(ward):
    server = ward.boot(3, host="a")
    status, rows = ward.command("pause", "a", "--for", "2H")
    assert (status, [row["paused"] for row in rows]) == (0, ["a"])
    ward.start_drains()
    ward.make_unreliable("a")
    ward.await_event(Kind.WAITING, reason="host_paused", server=server)
    assert not ward.migrations(server)

    assert ward.command("resume") == (0, rows)
    assert ward.command("resume", "a") == (0, [])
    ward.await_move(server)


def test_nobody_is_evicted(open_ward):
    ward = open_ward(2, vcpus=2)
    ward.fill("a", 0)
    (second,) = ward.fill("b", 1)
    ward.command("pause")
    assert ward.refuses(3, 2)
    assert ward.told(Kind.NO_ROOM, reason="fleet_paused")

    ward.command("resume")
    ward.command("pause", "a")
    ward.boot(3, 2)
    assert ward.evicted() == {second}


def test_a_fence_waits_until_the_pause_expires(ward):
    server = ward.boot(3, host="a")
    ward.watch()
    ward.command("pause", "--for", "1d")
    ward.die("a")
    ward.await_event(Kind.UNFENCED, reason="host_paused", host="a")
    ward.assert_untouched(server)
    ward.command("pause", "--for", "1s")
    ward.await_rescue(server)


def test_a_bad_command_gets_one_line_and_changes_nothing(open_ward):
    ward = open_ward(0)
    ward.add("node1")
    for words, cause in [
        (["pause", "node2"], "did you mean 'node1'"),
        (["pause", "--for", "10"], "with s, m, h or d"),
        (["pause", "--for", "31d"], "between 1s and 30d"),
        (["resume", "node2"], "did you mean 'node1'"),
        (["host", "recover", "node1", "--confirm-off"], "is still up"),
    ]:
        status, message = ward.command(*words)
        assert status == 1
        assert cause in message
    assert ward.admin.call("GET", "/os-aggregates")["aggregates"] == []
