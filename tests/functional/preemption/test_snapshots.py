"""A victim's snapshot goes once no server needs it, and never before."""

import pytest
from nova import exception

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.client import Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Refused
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver

FAST = {"uniserver_recovery": {"interval": 0.1, "restore_delay": 3600}}


@pytest.fixture
def site(small, monkeypatch):
    """A cloud whose Glance lets only an image's project delete it."""
    delete = releases.IMAGE_API.delete

    def if_owner(api, context, image):
        if context.project_id != "service":
            raise exception.ImageNotAuthorized(image_id=image)
        delete(api, context, image)

    monkeypatch.setattr(releases.IMAGE_API, "delete", if_owner)
    return small(options=FAST)


def evict(site, owner, count):
    """Return servers of the owner that have been evicted, and leave their room free."""
    flavor = site.admin.flavor(0)
    servers = [owner.request("batch", flavor) for _ in range(count)]
    for server in servers:
        site.await_server(server, "ACTIVE")
    site.delete(site.boot(3, vcpus=4))
    return servers


def snapshots(site):
    """By server."""
    images = list(site._nova.images.values())
    return {
        each["properties"]["instance_uuid"]: each["id"]
        for each in images
        if each["properties"].get("owner") == "service"
    }


def await_snapshots(site, *servers):
    wait_until(lambda: snapshots(site).keys() <= set(servers), "snapshots to go", 30)
    await_sweeps(site)
    assert snapshots(site).keys() == set(servers)


def await_sweeps(site):
    def lists():
        return site.endpoints.requests.count(
            ("uniserver", "image", "GET", "/v2/images")
        )

    goal = lists() + 2
    wait_until(lambda: lists() >= goal, "the snapshots to be listed")


def test_the_owner_unshelves_or_deletes_while_the_service_is_down_or_up(site):
    owner = Client("owner")
    early, deleted, late, shelved = evict(site, owner, 4)
    owner.act(early, "unshelve")
    site.await_server(early, "ACTIVE")
    owner.act(early, "shelve")
    site.await_server(early, "SHELVED_OFFLOADED")
    owner.call("DELETE", f"/servers/{deleted}")
    owners_images = set(site._nova.images) - set(snapshots(site).values())
    assert len(snapshots(site)) == 4

    site.start_recovery()
    await_snapshots(site, late, shelved)
    owner.act(late, "unshelve")
    await_snapshots(site, shelved)
    assert owners_images <= set(site._nova.images)
    assert sorted(
        (e.server, e.reason) for e in site.events_of(Kind.SNAPSHOT_DELETED)
    ) == sorted(
        [
            (early, "server_unshelved"),
            (late, "server_unshelved"),
            (deleted, "server_deleted"),
        ]
    )


def test_the_snapshot_of_a_failed_shelve_goes_but_not_while_it_is_written(site):
    (victim,) = site.fill("a", 0, vcpus=4)
    site.machines["a"].slow_disks.add(victim)
    site.start_recovery()
    site.admin.request("newcomer", site.admin.flavor(3))
    wait_until(lambda: snapshots(site), "the shelve to begin")
    site._nova.images[snapshots(site)[victim]]["status"] = "saving"
    await_snapshots(site, victim)
    site.machines["a"].bad_disks.add(victim)
    site.machines["a"].calm_down()
    await_snapshots(site)


def test_a_failed_unshelve_keeps_it_even_if_the_server_is_reset(site, monkeypatch):
    owner = Client("owner")
    (victim,) = evict(site, owner, 1)

    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(MachineDriver, "spawn", fail)
    owner.act(victim, "unshelve")
    owner.await_idle(victim)
    site.admin.act(victim, "os-resetState", {"state": "active"})
    site.start_recovery()
    await_snapshots(site, victim)


def test_it_stays_for_a_server_that_was_built_from_it(site):
    owner = Client("owner")
    (victim,) = evict(site, owner, 1)
    site._nova.flags(reclaim_instance_interval=3600)
    copy = owner.request("copy", site.admin.flavor(0), imageRef=snapshots(site)[victim])
    site.await_server(copy, "ACTIVE")
    for server in (victim, copy):
        owner.call("DELETE", f"/servers/{server}")
    site.await_server(copy, "SOFT_DELETED")
    site.start_recovery()
    await_snapshots(site, victim)
    assert site.events_of(Kind.WAITING, reason="snapshot_in_use", server=victim)
    owner.act(copy, "forceDelete")
    await_snapshots(site)


def test_images_that_only_look_like_ours_and_a_lost_cells_are_kept(site, monkeypatch):
    owner = Client("owner")
    deleted, lost = evict(site, owner, 2)
    images = site._nova.images
    real = images[snapshots(site)[deleted]]
    elsewhere = "00000000-0000-0000-0000-000000000001"
    for name, change in {
        "of-a-tenant": {"owner": "owner"},
        "of-another-region": {"instance_uuid": elsewhere},
    }.items():
        images[name] = {**real, "id": name, "properties": real["properties"] | change}
    owner.call("DELETE", f"/servers/{deleted}")
    send, servers = ComputeApi.send, ComputeApi.servers

    def fail_for_it(api, version, method, path, body=None):
        if lost in path:
            raise Refused(500, "The cell is down")
        return send(api, version, method, path, body)

    monkeypatch.setattr(ComputeApi, "send", fail_for_it)
    monkeypatch.setattr(
        ComputeApi, "servers", lambda *args: (s for s in servers(*args) if s.id != lost)
    )
    site.start_recovery()
    await_snapshots(site, lost, elsewhere)
    assert "of-a-tenant" in images
    assert site.events_of(Kind.LEFTOVERS, reason="server_unknown", server=elsewhere)


def test_a_dry_run_and_an_outage_of_glance_only_put_it_off(site):
    owner = Client("owner")
    (victim,) = evict(site, owner, 1)
    owner.call("DELETE", f"/servers/{victim}")
    dry = site.start_recovery({"uniserver": {"dry_run": True}})
    site.await_event(Kind.DRY_RUN, reason="server_deleted", server=victim)
    dry.stop()
    site.endpoints.down.add("image")
    site.start_recovery()
    site.await_event(Kind.FAULT)
    assert victim in snapshots(site)
    site.endpoints.down.clear()
    await_snapshots(site)


def test_a_404_that_is_not_novas_deletes_nothing(site, monkeypatch):
    owner = Client("owner")
    (victim,) = evict(site, owner, 1)
    owner.act(victim, "lock")
    send = ComputeApi.send

    def misroute(api, version, method, path, body=None):
        path = "/no-such-route" if path == f"/servers/{victim}" else path
        return send(api, version, method, path, body)

    monkeypatch.setattr(ComputeApi, "send", misroute)
    site.start_recovery()
    await_snapshots(site, victim)


def break_offload(site, monkeypatch, victim):
    def fail(*args, **kwargs):
        raise OSError("The disk is gone, but the guest is still defined")

    with monkeypatch.context() as patch:
        patch.setattr(MachineDriver, "destroy", fail)
        assert site.refuses(3)
        site.await_server(victim, "SHELVED")


def test_it_stays_for_a_server_that_is_started_after_half_an_offload(site, monkeypatch):
    (victim,) = site.fill("a", 0, vcpus=4)
    break_offload(site, monkeypatch, victim)
    site.admin.act(victim, "unshelve")
    site.await_server(victim, "ACTIVE")
    site.start_recovery()
    await_snapshots(site, victim)


def test_it_stays_for_a_server_that_is_reset_after_half_an_offload(site, monkeypatch):
    (victim,) = site.fill("a", 0, vcpus=4)
    break_offload(site, monkeypatch, victim)
    site.admin.act(victim, "os-resetState", {"state": "active"})
    site.start_recovery()
    await_snapshots(site, victim)


def test_it_goes_with_a_server_that_nova_destroys_instead_of_soft_deleting(
    site, monkeypatch
):
    owner = Client("owner")
    (victim,) = evict(site, owner, 1)
    site._nova.flags(reclaim_instance_interval=3600)
    monkeypatch.setattr(
        "nova.compute.utils.may_have_ports_or_volumes", lambda _: True, raising=False
    )
    owner.call("DELETE", f"/servers/{victim}")
    site.start_recovery()
    await_snapshots(site)
