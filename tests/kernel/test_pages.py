"""Retiring real pages as the user nova, through Nova's privsep context."""

from nova_uniserver.policy.lifecycle import Cause, State
from tests.kernel.server import CORRECTED, FATAL
from tools.labcloud.waiting import until


def repeat_error(server, address):
    for _ in range(2):
        server.memory_error(CORRECTED, address)
        server.errors()


def pages(server):
    retirer, found = server.call("pages")
    # Debian's rasdaemon is built without retirement, though its defaults ask for it.
    assert retirer == "nova-uniserver"
    return {status: addresses for status, addresses in found.items() if addresses}


def test_the_kernels_refusal_makes_the_host_unreliable(server):
    code = int(server.shell("grep 'Kernel code' /proc/iomem").split("-")[0], 16)
    before = server.corrupted_kib()
    repeat_error(server, code)
    until(lambda: server.errors() or "refused" in pages(server), "the refusal", 60)
    assert (pages(server), server.corrupted_kib()) == ({"refused": [code]}, before)
    assert (server.health.state, server.health.cause) == (
        State.UNRELIABLE,
        Cause.PAGE_IN_USE,
    )


def test_a_page_is_retired_and_again_after_a_fatal_machine_check(server):
    where, before = server.allocate(b"a guest's data"), server.corrupted_kib()
    repeat_error(server, address := where())
    assert pages(server) == {"retired": [address]}
    assert server.corrupted_kib() == before + 4
    assert server.call("last_page") == b"a guest's data"
    assert where() != address
    assert server.health.state is State.RELIABLE

    # A service that restarts in the same boot writes the address a second time.
    server.restart()
    assert (server.errors(), pages(server)) == ([], {"retired": [address]})
    assert server.corrupted_kib() == before + 4

    server.shell("sync")
    server.machine_check(FATAL)
    server.machine.wait_for_crash()
    server.boot()
    assert server.corrupted_kib() == 0
    server.restart()
    server.errors()
    assert (pages(server), server.corrupted_kib()) == ({"retired": [address]}, 4)
    assert server.health.state is State.UNRELIABLE
    assert "Fatal machine check" in server.health.reason
