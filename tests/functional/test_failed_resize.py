"""Nova leaves the flavor of a failed resize in the request spec."""

import threading
from unittest import mock

from nova import context, exception, objects

from nova_uniserver.demo.waiting import wait_until
from tests.functional import releases

pytestmark = releases.CLAIMS


def fail_to_resize(site, server, priority, vcpus):
    """As libvirt's driver fails a resize to a smaller disk."""
    flavor, over = site.admin.flavor(priority, vcpus), threading.Event()
    source = site.machines[site.host(server)].manager
    cause = exception.InstanceFaultRollback(exception.ResizeError(reason="Too small."))
    resize = source.resize_instance

    def noting_its_end(*args, **more):
        try:
            resize(*args, **more)
        finally:
            over.set()

    def requested():
        admin = context.get_admin_context()
        return objects.RequestSpec.get_by_instance_uuid(admin, server).flavor.flavorid

    with (
        mock.patch.object(
            source.driver, "migrate_disk_and_power_off", side_effect=cause
        ),
        mock.patch.object(source, "resize_instance", noting_its_end),
    ):
        site.admin.act(server, "resize", {"flavorRef": flavor})
        wait_until(over.is_set, "the resize to fail")
    wait_until(lambda: requested() == flavor, "Nova to record the new flavor")
    site.await_server(server, "ACTIVE")


def test_a_low_priority_gains_no_right_to_evict(open_site):
    site = open_site(hosts=2, vcpus=2)
    server = site.boot(0, vcpus=2, host="a")
    fail_to_resize(site, server, 3, vcpus=2)
    site.admin.act(server, "shelve")
    site.await_server(server, "SHELVED_OFFLOADED")
    others = site.fill("a", 1) + site.fill("b", 1)
    site.admin.act(server, "unshelve")
    assert site.admin.await_idle(server)["status"] == "SHELVED_OFFLOADED"
    assert not site.evicted() & set(others)


def test_a_high_priority_is_rescued_with_its_own_size(open_site):
    site = open_site(hosts=2, vcpus=2)
    server = site.boot(3, vcpus=2, host="a")
    fail_to_resize(site, server, 0, vcpus=1)
    victims = site.fill("b", 0)
    # The victim would be restored to a.
    site.start_drains({"uniserver_recovery": {"restore_delay": 3600}})
    site.make_unreliable("a")
    assert site.await_move(server) == "b"
    assert site.evicted() == set(victims)
    site.await_true_allocations()
    assert site.used_vcpus() == {"b": 2}


def test_a_group_is_rescued_with_its_members_own_sizes(open_site):
    options = {"DEFAULT": {"allow_resize_to_same_host": True}}
    site = open_site(hosts=1, options=options)
    hints = {"group": site.group("affinity")}
    members = [site.boot(each, hints=hints) for each in (3, 2)]
    fail_to_resize(site, members[1], 0, vcpus=4)
    site.add("b", vcpus=2)
    site.start_drains()
    site.make_unreliable("a")
    assert {site.await_move(each) for each in members} == {"b"}
