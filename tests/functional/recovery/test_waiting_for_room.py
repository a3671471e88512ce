"""A victim and a dead host's server want the same room."""

import pytest

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind


def evict(cluster):
    """Return a victim, and the two servers that fill host b since."""
    (victim,) = cluster.fill("b", 0, vcpus=1)
    other = cluster.boot(3, host="b")
    newcomer = cluster.boot(3)
    cluster.await_server(victim, "SHELVED_OFFLOADED")
    return victim, other, newcomer


@pytest.mark.parametrize("wait", ["a pause", "more room"])
def test_a_victim_is_not_restored_into_the_room_of_a_dead_hosts_server(
    open_cluster, wait
):
    cluster = open_cluster(2, vcpus=2)
    server = cluster.boot(1, 2 if wait == "more room" else 1, host="a")
    if wait == "a pause":
        filler = cluster.boot(None, host="a")
        cluster.admin.act(filler, "os-stop")
    victim, other, newcomer = evict(cluster)
    recovery = cluster.watch()
    cluster.die("a")
    cluster.await_server(server, "ERROR")
    if wait == "a pause":
        assert cluster.command("pause", "a")[0] == 0
        recovery.stop()
        cluster.watch()

    cluster.delete(other)
    wait_until(
        lambda: (
            cluster.events_of(Kind.RESTORING)
            or cluster.events_of(Kind.WAITING, reason="room_reserved", server=victim)
        ),
        "a decision",
    )
    assert not cluster.events_of(Kind.RESTORING)
    if wait == "a pause":
        assert cluster.command("resume", "a")[0] == 0
        assert cluster.await_evacuation(server) == "b"
        cluster.delete(newcomer)
    else:
        cluster.delete(newcomer)
        assert cluster.await_evacuation(server) == "b"
        cluster.delete(server)
    cluster.await_server(victim, "ACTIVE")
