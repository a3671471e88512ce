"""What owners have done with a server before its host died, and what they do after."""

import pytest
from nova.tests import fixtures

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Deposed, Refused
from nova_uniserver.reporting.events import Kind
from tests.functional import releases

LOCAL = {"uniserver": {"disk_store": "local"}}


def stopped(ward, priority=3, **more):
    server = ward.boot(priority, host="a", **more)
    ward.admin.act(server, "os-stop")
    ward.await_server(server, "SHUTOFF")
    return server


@releases.CLAIMS
def test_a_server_from_the_snapshot_of_a_volume_backed_one_is_evacuated(open_ward):
    ward = open_ward(2, LOCAL)
    cinder = ward._nova.useFixture(fixtures.CinderFixture(ward._nova))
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
    on_volume = ward.boot(3, host="a", imageRef=image)
    assert ward.admin.server(on_volume)["image"]["id"] == image
    with_data = ward.boot(3, host="a")
    attachment = {"volumeAttachment": {"volumeId": cinder.SWAP_OLD_VOL}}
    ward.admin.call("POST", f"/servers/{with_data}/os-volume_attachments", attachment)
    ward.watch()
    ward.die("a")

    ward.await_event(Kind.STRANDED, reason="local_disk", server=with_data)
    wait_until(
        lambda: (
            ward.evacuations(on_volume) or ward.told(Kind.STRANDED, server=on_volume)
        ),
        "a decision",
    )
    assert not ward.told(Kind.STRANDED, server=on_volume)
    ward.await_rescue(on_volume)
    assert not ward.evacuations(with_data)


def test_a_server_that_is_started_on_a_fenced_host_runs_elsewhere(
    open_ward, monkeypatch
):
    ward = open_ward(2, {"uniserver": {"exempt_flavors": ["amphora"]}})
    started, rebooted, untouched = (stopped(ward) for _ in range(3))
    exempt = ward.admin.request(
        "exempt", ward.admin.flavor(3, name="amphora"), host="a"
    )
    ward.await_server(exempt, "ACTIVE")
    ward.admin.act(exempt, "os-stop")
    ward.await_server(exempt, "SHUTOFF")
    recovery = ward.watch()
    ward.die("a")
    ward.await_event(Kind.FENCED, host="a")

    def die_instead(api, server):
        raise Deposed

    with monkeypatch.context() as patch:
        patch.setattr(ComputeApi, "evacuate", die_instead)
        for server in (started, exempt):
            ward.admin.act(server, "os-start")
        ward.await_event(Kind.STRANDED, reason="exempt", server=exempt)
        ward.await_event(Kind.RESET, reason="wrong_state", server=started)
        recovery.stop()
    ward.admin.act(rebooted, "reboot", {"type": "HARD"})
    ward.watch()

    ward.await_rescue(started, rebooted)
    assert (ward.status(untouched), ward.evacuations(untouched)) == ("SHUTOFF", 0)


@releases.BUSY_EVACUATION
def test_a_stop_on_a_dead_host_ends_so_that_the_owner_can_start_it(open_ward):
    ward = open_ward(2, vcpus=2)
    restarted, only_stopped = ward.fill("a", 1, 1, vcpus=1)
    ward.watch().stop()
    ward.die("a")
    for server in (restarted, only_stopped):
        ward.admin.act(server, "os-stop")
    with pytest.raises(Refused, match="409"):
        ward.admin.act(restarted, "os-start")
    # The first tries fail, and leave both in ERROR.
    ward.restart("b", {"uniserver": {"disk_store": "other"}})
    recovery = ward.watch()
    for server in (restarted, only_stopped):
        ward.await_event(Kind.STRANDED, server=server)
    recovery.stop()
    ward.restart("b")
    ward.watch()

    for server in (restarted, only_stopped):
        ward.await_event(Kind.EVACUATED, server=server)
        assert (ward.host(server), ward.status(server)) == ("b", "SHUTOFF")
    ward.admin.act(restarted, "os-start")
    ward.await_rescue(restarted)

    # Both stops have waited in its queue.
    ward.power_on("a")
    ward.await_event(
        Kind.REFUSED, "(stop_instance)", reason="server_moved_on", server=restarted
    )
    assert (ward.status(restarted), ward.copies(only_stopped)) == ("ACTIVE", [])


@releases.BUSY_EVACUATION
def test_a_host_that_returns_first_does_what_the_owners_have_asked(open_ward):
    ward = open_ward(1)
    ward.add("other", {"uniserver": {"disk_store": "other"}})
    started, going_off = stopped(ward, 1), ward.boot(1, host="a")
    ward.watch().stop()
    ward.die("a")
    ward.admin.act(started, "os-start")
    ward.admin.act(going_off, "os-stop")
    ward.watch()
    for server in (started, going_off):
        ward.await_server(server, "ERROR")

    ward.power_on("a")
    ward.await_rejoined("a")
    ward.await_server(started, "ACTIVE")
    ward.await_server(going_off, "SHUTOFF")
    assert (ward.copies(started), ward.copies(going_off)) == (["a"], [])


def test_a_request_that_stock_nova_would_carry_out_keeps_its_server_there(open_ward):
    ward = open_ward(2, {"uniserver_evacuation": {"rebuild_local_disks": True}})
    machine = ward.add("stock", stock=True)
    rebooted, idle = (ward.boot(3, host="stock") for _ in range(2))
    ward.watch()
    machine.panel.stop_answering()
    ward.stop(machine)
    ward.admin.act(rebooted, "reboot", {"type": "HARD"})
    ward.await_rescue(idle, source="stock")
    ward.await_event(Kind.STRANDED, reason="request_queued", server=rebooted)
    assert not ward.evacuations(rebooted)
