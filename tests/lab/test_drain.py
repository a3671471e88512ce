"""A running guest outlives its host's errors."""

from tests.lab.site import PREFIX
from tools.labcloud.client import HOST
from tools.labcloud.control import in_parallel
from tools.labcloud.host import INSTANCES, SERVICE
from tools.labcloud.plan import BIN
from tools.labcloud.waiting import until


def has_disk(host, server):
    return host.output(["test", "-e", f"{INSTANCES}/{server}/disk"]) is not None


def test_injected_errors_move_the_guest_on_shared_storage(site):
    high, low = site.boot(3, 0, host="host1")
    assert has_disk(site.hosts["host2"], high)
    before = site.console(high)[-1]

    site.use("host1").inject()

    site.await_rescue(high, "host1", before)
    assert site.state("host1") == "Unreliable"
    assert site.running_on(low) == ["host1"]
    assert site.consumers("host1") == {low}


def test_block_migration_takes_the_disk_along(site):
    source = site.use("host1", reboot=True)
    source.kill()
    source.forget()
    source.boot(local_disks=True)
    source.start_service()
    # The mount is gone on purpose.
    source.run(
        [BIN / "nova-uniserver", "reset", f"--config-file={source.home}/nova.conf"]
    )
    until(
        lambda: PREFIX + "STORAGE_LOST" not in site.admin.traits("host1"), "the reset"
    )
    (server,) = site.boot(3, host="host1")
    assert not has_disk(site.hosts["host2"], server)
    before = site.console(server)[-1]

    source.inject()

    site.await_rescue(server, "host1", before)
    until(lambda: not has_disk(source, server), "the old disk to go")
    site.act(server, "reboot", {"type": "HARD"})
    site.await_idle(server)
    until(
        lambda: max(site.console(server), default=before).boots == before.boots + 1,
        "the guest to find on its disk that it has booted before",
    )


def test_hosts_with_stock_nova_take_boots_and_drains(site):
    stock = ("host2", "host3")
    in_parallel(*(lambda n=name: site.restart(n, stock=True) for name in stock))
    for name in stock:
        site.change_traits(name, lambda old: [t for t in old if PREFIX not in t])
    (server,) = site.boot(3, host="host1")
    before = site.console(server)[-1]

    site.use("host1").inject()

    assert site.await_rescue(server, "host1", before) in stock
    assert site.server(*site.boot(3))[HOST] in stock


def test_a_service_that_is_killed_in_a_migration_finishes_the_drain(site):
    (server,) = site.boot(3, host="host1")
    before, source = site.console(server)[-1], site.use("host1")
    source.inject()
    until(lambda: site.migrations(server), "a migration")
    until(lambda: len(site.running_on(server)) == 2, "the copy to begin", pause=0)

    source.stop(SERVICE, cleanly=False)
    source.start_service()

    site.await_rescue(server, "host1", before)
    assert site.told("host1", "leftovers")
    assert site.consumers("host1") == set()
