"""What owners have done with a server before its host died, and what they do after."""

import pytest
from nova.tests import fixtures

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Deposed, Refused
from nova_uniserver.reporting.events import Kind
from tests.functional import releases

LOCAL = {"uniserver": {"disk_store": "local"}}


def stopped(cluster, priority=3, **more):
    server = cluster.boot(priority, host="a", **more)
    cluster.admin.act(server, "os-stop")
    cluster.await_server(server, "SHUTOFF")
    return server


@releases.CLAIMS
def test_a_server_from_the_snapshot_of_a_volume_backed_one_is_evacuated(open_cluster):
    cluster = open_cluster(2, LOCAL)
    cinder = cluster._nova.useFixture(fixtures.CinderFixture(cluster._nova))
    root = {
        "boot_index": 0,
        "device_name": "/dev/vda",
        "source_type": "volume",
        "destination_type": "volume",
        "volume_id": cinder.IMAGE_BACKED_VOL,
    }
    body = {
        "name": "snapshot",
        "status": "active",
        "size": 0,
        "min_disk": 0,
        "disk_format": "raw",
        "container_format": "bare",
        "properties": {
            "root_device_name": "/dev/vda",
            "bdm_v2": True,
            "block_device_mapping": [root],
        },
    }
    image = releases.IMAGE_API().create(None, body)["id"]
    on_volume = cluster.boot(3, host="a", imageRef=image)
    assert cluster.admin.server(on_volume)["image"]["id"] == image
    with_data = cluster.boot(3, host="a")
    attachment = {"volumeAttachment": {"volumeId": cinder.SWAP_OLD_VOL}}
    cluster.admin.call(
        "POST", f"/servers/{with_data}/os-volume_attachments", attachment
    )
    cluster.watch()
    cluster.die("a")

    cluster.await_event(Kind.STRANDED, reason="local_disk", server=with_data)
    wait_until(
        lambda: (
            cluster.evacuations(on_volume)
            or cluster.events_of(Kind.STRANDED, server=on_volume)
        ),
        "a decision",
    )
    assert not cluster.events_of(Kind.STRANDED, server=on_volume)
    cluster.await_evacuation(on_volume)
    assert not cluster.evacuations(with_data)


def test_a_server_that_is_started_on_a_fenced_host_runs_elsewhere(
    open_cluster, monkeypatch
):
    cluster = open_cluster(2, {"uniserver": {"exempt_flavors": ["amphora"]}})
    started, rebooted, untouched = (stopped(cluster) for _ in range(3))
    exempt = cluster.admin.request(
        "exempt", cluster.admin.flavor(3, name="amphora"), host="a"
    )
    cluster.await_server(exempt, "ACTIVE")
    cluster.admin.act(exempt, "os-stop")
    cluster.await_server(exempt, "SHUTOFF")
    recovery = cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.FENCED, host="a")

    def die_instead(api, server):
        raise Deposed

    with monkeypatch.context() as patch:
        patch.setattr(ComputeApi, "evacuate", die_instead)
        for server in (started, exempt):
            cluster.admin.act(server, "os-start")
        cluster.await_event(Kind.STRANDED, reason="exempt", server=exempt)
        cluster.await_event(Kind.RESET, reason="wrong_state", server=started)
        recovery.stop()
    cluster.admin.act(rebooted, "reboot", {"type": "HARD"})
    cluster.watch()

    cluster.await_evacuation(started, rebooted)
    assert (cluster.status(untouched), cluster.evacuations(untouched)) == ("SHUTOFF", 0)


@releases.BUSY_EVACUATION
def test_a_stop_on_a_dead_host_ends_so_that_the_owner_can_start_it(open_cluster):
    cluster = open_cluster(2, vcpus=2)
    restarted, only_stopped = cluster.fill("a", 1, 1, vcpus=1)
    cluster.watch().stop()
    cluster.die("a")
    for server in (restarted, only_stopped):
        cluster.admin.act(server, "os-stop")
    with pytest.raises(Refused, match="409"):
        cluster.admin.act(restarted, "os-start")
    # The first tries fail, and leave both in ERROR.
    cluster.restart("b", {"uniserver": {"disk_store": "other"}})
    recovery = cluster.watch()
    for server in (restarted, only_stopped):
        cluster.await_event(Kind.STRANDED, server=server)
    recovery.stop()
    cluster.restart("b")
    cluster.watch()

    for server in (restarted, only_stopped):
        cluster.await_event(Kind.EVACUATED, server=server)
        assert (cluster.host(server), cluster.status(server)) == ("b", "SHUTOFF")
    cluster.admin.act(restarted, "os-start")
    cluster.await_evacuation(restarted)

    # Both stops have waited in its queue.
    cluster.power_on("a")
    cluster.await_event(
        Kind.REFUSED, "(stop_instance)", reason="server_moved_on", server=restarted
    )
    assert (cluster.status(restarted), cluster.copies(only_stopped)) == ("ACTIVE", [])


@releases.BUSY_EVACUATION
def test_a_host_that_returns_first_does_what_the_owners_have_asked(open_cluster):
    cluster = open_cluster(1)
    cluster.add("other", {"uniserver": {"disk_store": "other"}})
    started, going_off = stopped(cluster, 1), cluster.boot(1, host="a")
    cluster.watch().stop()
    cluster.die("a")
    cluster.admin.act(started, "os-start")
    cluster.admin.act(going_off, "os-stop")
    cluster.watch()
    for server in (started, going_off):
        cluster.await_server(server, "ERROR")

    cluster.power_on("a")
    cluster.await_rejoined("a")
    cluster.await_server(started, "ACTIVE")
    cluster.await_server(going_off, "SHUTOFF")
    assert (cluster.copies(started), cluster.copies(going_off)) == (["a"], [])


def test_a_request_that_stock_nova_would_carry_out_keeps_its_server_there(open_cluster):
    cluster = open_cluster(2, {"uniserver_evacuation": {"rebuild_local_disks": True}})
    machine = cluster.add("stock", stock=True)
    rebooted, idle = (cluster.boot(3, host="stock") for _ in range(2))
    cluster.watch()
    machine.bmc.stop_answering()
    cluster.stop(machine)
    cluster.admin.act(rebooted, "reboot", {"type": "HARD"})
    cluster.await_evacuation(idle, source="stock")
    cluster.await_event(Kind.STRANDED, reason="request_queued", server=rebooted)
    assert not cluster.evacuations(rebooted)
