"""A victim and a dead host's server want the same room."""

import pytest

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind


def evict(ward):
    """Return a victim, and the two servers that fill host b since."""
    (victim,) = ward.fill("b", 0, vcpus=1)
    other = ward.boot(3, host="b")
    newcomer = ward.boot(3)
    ward.await_server(victim, "SHELVED_OFFLOADED")
    return victim, other, newcomer


@pytest.mark.parametrize("wait", ["a pause", "more room"])
def test_a_victim_is_not_restored_into_the_room_of_a_dead_hosts_server(open_ward, wait):
    ward = open_ward(2, vcpus=2)
    server = ward.boot(1, 2 if wait == "more room" else 1, host="a")
    if wait == "a pause":
        filler = ward.boot(None, host="a")
        ward.admin.act(filler, "os-stop")
    victim, other, newcomer = evict(ward)
    recovery = ward.watch()
    ward.die("a")
    ward.await_server(server, "ERROR")
    if wait == "a pause":
        assert ward.command("pause", "a")[0] == 0
        recovery.stop()
        ward.watch()

    ward.delete(other)
    wait_until(
        lambda: (
            ward.told(Kind.RESTORING)
            or ward.told(Kind.WAITING, reason="room_reserved", server=victim)
        ),
        "a decision",
    )
    assert not ward.told(Kind.RESTORING)
    if wait == "a pause":
        assert ward.command("resume", "a")[0] == 0
        assert ward.await_rescue(server) == "b"
        ward.delete(newcomer)
    else:
        ward.delete(newcomer)
        assert ward.await_rescue(server) == "b"
        ward.delete(server)
    ward.await_server(victim, "ACTIVE")
