"""Servers with ports, volumes and disks in Ceph leave a failing host while they run."""

import contextlib

import pytest

from tools.labcloud.host import SERVICE
from tools.labcloud.waiting import until

# All three servers move at once, so that a fault meets each kind at the same step.
TOGETHER = {
    "DEFAULT": {"max_concurrent_live_migrations": 3, "vif_plugging_timeout": 45},
}
DRAIN_TOGETHER = {
    "uniserver_drain": {
        "max_concurrent": 3,
        "retry_interval": 3,
        "max_retry_interval": 10,
    },
}
# In MiB/s, so that a copy lasts until the test raises it.
SLOW_COPY = {**TOGETHER, "libvirt": {"live_migration_bandwidth": 1}}


@pytest.fixture(autouse=True)
def no_guest_reboots(site, servers):
    before = [site.boots(each) for each in servers]
    yield
    assert [site.boots(each) for each in servers] == before


@contextlib.contextmanager
def migrations_held(site, servers, step):
    """Drain until each server's migration is at this step, and keep them there."""
    site.restart(site.source.name, TOGETHER if step == "preparing" else SLOW_COPY)
    site.restart_recovery(DRAIN_TOGETHER)
    if step == "preparing":
        with site.ports_held(site.destination):
            site.drain()
            site.await_plugs(site.destination, servers)
            yield
    else:
        site.drain()
        ids = {each.id for each in servers}
        until(lambda: ids <= site.destination.guests(), "the copies to begin")
        yield


def finish_copies(site, servers):
    def have_left():
        for each in site.source.guests():
            site.source.output(["virsh", "migrate-setspeed", each, "1000"])
        return not site.source.guests()

    until(have_left, "the guests to leave", timeout=420)


@pytest.mark.core
def test_a_drain_takes_ports_and_volumes_along(site, servers):
    site.drain()
    site.await_sound(servers, site.destination)


@pytest.mark.parametrize("part", ["cinder", "neutron", "ceph"])
def test_a_service_is_down_when_the_drain_begins(site, servers, part):
    site.restart(site.source.name, TOGETHER)
    site.restart_recovery(DRAIN_TOGETHER)
    with site.outage(part, at_least=45):
        site.drain()
        until(lambda: site.recovery_told("migrating"), "a request")
    site.await_sound(servers, site.destination)


@pytest.mark.parametrize("part", ["cinder", "neutron", "ceph"])
def test_a_service_goes_down_during_the_copy(site, servers, part):
    with migrations_held(site, servers, "copying"), site.outage(part, at_least=45):
        if part != "ceph":
            finish_copies(site, servers)
    finish_copies(site, servers)
    site.await_sound(servers, site.destination)


def test_network_vif_plugged_never_comes(site, servers):
    earlier = site.migration_counts(servers)
    with migrations_held(site, servers, "preparing"):
        site.disable(site.destination)
        site.await_failed_moves(servers, earlier)
        site.await_sound(servers, site.source)
    site.enable(site.destination)
    site.await_sound(servers, site.destination)


@pytest.mark.parametrize("step", ["preparing", "copying"])
def test_the_destination_dies(site, servers, step):
    with migrations_held(site, servers, step):
        site.disable(site.destination)
        site.kill(site.destination)
    site.await_sound(servers, site.source)
    site.revive(site.destination)
    site.await_sound(servers, site.source)


@pytest.mark.parametrize("step", ["preparing", "copying"])
@pytest.mark.parametrize("side", ["source", "destination"])
def test_a_compute_service_is_killed(site, servers, side, step):
    host = site.use(getattr(site, side).name)
    with migrations_held(site, servers, step):
        host.stop(SERVICE, cleanly=False)
    if step == "copying":
        # libvirt goes on without Nova.
        finish_copies(site, servers)
    host.start_service()
    site.await_sound(servers, site.destination)
