"""Hosts lose their path to Ceph, and keep their heartbeats."""

import time

from tests.lab.test_storage import QUICK, TIMEOUT, is_lost
from tools.labcloud.ceph_profile.servers import Kind
from tools.labcloud.waiting import until


def test_a_host_whose_guests_are_stuck_is_recovered(site, servers):
    site.restart_recovery(QUICK)
    host = site.use(site.source.name)
    site.disable(site.spare)
    began = time.monotonic()
    host.cut_storage()
    until(lambda: is_lost(site, host), "the loss to be published", timeout=60)
    noticed = time.monotonic()
    until(lambda: not host.on, "the fence", timeout=300)
    print(
        f"noticed in {noticed - began:.0f} s, off in {time.monotonic() - began:.0f} s"
    )
    assert time.monotonic() - noticed > TIMEOUT - 5
    site.await_sound(servers, site.destination)


def test_a_host_that_uses_ceph_only_through_volumes_notices_the_loss(site):
    host = site.source
    site.restart(host.name, {"libvirt": {"images_type": "raw"}})
    server = site.boot_one(Kind.VOLUME_ROOT, 3)
    host.cut_storage()
    try:
        until(lambda: is_lost(site, host), "the loss to be published", timeout=60)
    finally:
        host.heal()
    until(lambda: not is_lost(site, host), "the loss to end")
    site.await_sound([server], host)
