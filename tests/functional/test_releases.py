"""What must hold on every release, although each needs another way to it."""

import contextlib
import ctypes
import json
import os
import threading
from pathlib import Path

import pytest
from nova import context, objects, service
from nova.compute import rpcapi
from nova.virt import driver as nova_driver
from oslo_config import cfg

from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities
from nova_uniserver.compute import driver
from nova_uniserver.compute.health import state_file
from nova_uniserver.demo.client import TASK
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import BadInput, Refused
from nova_uniserver.reporting.events import Kind
from nova_uniserver.sources.edac import EdacSource
from tests.functional.machine import Machine
from tests.unit.sources.sysfs import Sysfs

STATE = Path(__file__).with_name("state-as-written.json")
without_claims = pytest.mark.skipif(
    abilities.CLAIMS, reason="this release lacks the fault of Ocata that is made up for"
)


@pytest.mark.core
def test_each_release_opens_and_writes_the_same_state_file(open_site):
    site, machine, saved = open_site(0), Machine("a"), json.loads(STATE.read_text())
    machine.boot_id, machine.clock = saved["boot_id"], lambda: 1_700_000_100
    path = state_file.location(site.directory, "a")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(STATE.read_text())
    site.start(machine)
    assert site.stats("a")["uniserver_state"] == "unreliable"
    wait_until(lambda: not state_file.load(path).stopped_cleanly, "a write")
    site.stop(machine)
    saved["health"] |= {
        "on_probation": [["memory", ""]],
        "failing": [],
        "suspect_parts": [
            {"component": "memory", "part": "", "since": 1700000000, "uncorrected": 1}
            | {"serial": ""}
        ],
        "faults": {"cells": [], "pages": []},
        "crash": None,
        "explained": [],
    }
    saved |= {"watched_until": 1_700_000_100, "revision": 2, "poisoned_pages": []}
    saved["margin_history"] = {
        "exposed": False,
        "nominal_until": 0.0,
        "recovering": False,
        "setbacks": 0,
    }
    assert json.loads(path.read_text()) == saved


def test_two_drains_do_not_take_the_same_room(open_site):
    site = open_site(3, {"uniserver": {"max_unreliable_share": 1}}, vcpus=4)
    site.start_drains()
    servers = {name: site.boot(3, vcpus=4, host=name) for name in "ab"}
    for name, server in servers.items():
        site.machines[name].restless.add(server)
    site.make_unreliable("a", "b")
    refused = site.await_event(Kind.WAITING, reason="no_valid_host").server
    ((source, server),) = ((n, s) for n, s in servers.items() if s != refused)
    for name in servers:
        site.machines[name].calm_down()
    assert site.await_move(server, source) == "c"
    assert set(site.machines["c"].guests) == {server}


def test_a_read_that_hangs_in_the_kernel_stops_nothing_else(open_site, monkeypatch):
    site, machine = open_site(0), Machine("a")
    machine.has_error_call = False
    Sysfs(site.directory / "sys").controller()
    site.start(machine, {"uniserver_sources": {"timeout": 0.5}})
    (reader, writer), read = os.pipe(), EdacSource.read

    def hang(*args):
        # eventlet would make Python's own read yield.
        ctypes.CDLL(None).read(reader, ctypes.create_string_buffer(1), 1)
        return read(*args)

    monkeypatch.setattr(EdacSource, "read", hang)
    try:
        site.await_event(Kind.BLIND, "no answer within")
        assert site.host(site.boot(0)) == "a"
    finally:
        monkeypatch.undo()
        os.close(writer)
        os.close(reader)


def test_servers_that_were_booted_together_are_drained_one_by_one(open_site):
    site = open_site(1, recovery=True)
    site.boot(3, min_count=2, max_count=2)
    servers = [site.admin.await_idle(each["id"])["id"] for each in site.admin.servers()]
    site.add("b")
    site.make_unreliable("a")
    assert [site.await_move(server) for server in servers] == ["b", "b"]


def test_an_operators_cold_migration_evicts_nobody(open_site):
    site = open_site(2, vcpus=4)
    (server,), _ = site.fill("a", 3), site.fill("b", 0, 1)
    with contextlib.suppress(Refused):
        site.admin.act(server, "migrate")
    assert (site.admin.await_idle(server)["status"], site.host(server)) == (
        "ACTIVE",
        "a",
    )
    assert site.evicted() == set()


def test_the_migration_of_a_deleted_server_is_gone(open_site):
    site, admin = open_site(2, recovery=True), context.get_admin_context()
    server = site.boot(3, host="a")
    site.make_unreliable("a")
    site.await_move(server)
    (move,) = site.migrations(server)
    assert records.migration(admin, move["id"]).instance_uuid == server
    site.delete(server)
    assert records.migration(admin, move["id"]) is None


@without_claims
def test_the_hint_of_a_rebuild_gets_no_room_that_is_promised(open_site):
    site = open_site(2, vcpus=4, recovery=True)
    server = site.boot(3, vcpus=4, host="a")
    site.machines["a"].restless.add(server)
    site.make_unreliable("a")
    site.await_status(server, "running")
    assert site.refuses(2, host="b", hints={"_nova_check_type": "rebuild"})


@without_claims
def test_nobody_is_evicted_for_disk_that_the_host_will_not_show(open_site):
    site = open_site(1, vcpus=4)
    site.fill("a", 0, vcpus=4)
    manager = site.machines["a"].manager
    manager.driver.host_status_base["disk_available_least"] = 0
    manager.update_available_resource(context.get_admin_context())
    assert site.refuses(3)
    assert site.evicted() == set()


@without_claims
def test_an_operators_migration_that_is_not_taken_over_stays_locked(
    open_site, monkeypatch
):
    """In ERROR its owner could reboot it here, while its guest runs over there."""
    site = open_site(2)
    server, manager = site.boot(3, host="a"), site.machines["a"].manager
    ended, migrate = threading.Event(), manager._do_live_migration

    def noting_the_end(*args):
        try:
            migrate(*args)
        finally:
            ended.set()

    monkeypatch.setattr(manager, "_do_live_migration", noting_the_end)
    monkeypatch.setattr(
        rpcapi.ComputeAPI, "post_live_migration_at_destination", lambda *args: None
    )
    site.live_migrate(server)
    wait_until(ended.is_set, "the source to finish")
    assert site.admin.server(server)[TASK] == "migrating"


@without_claims
@pytest.mark.parametrize(("host", "kept"), [("a", False), ("elsewhere", True)])
def test_a_guest_that_fails_to_start_keeps_its_disks_in_an_evacuation(
    open_site, host, kept
):
    site, admin = open_site(1), context.get_admin_context()
    instance = objects.Instance.get_by_uuid(admin, site.boot(3))
    disk = site.directory / instance.uuid / "disk"
    disk.parent.mkdir()
    disk.touch()
    cfg.CONF.set_override("host", host)
    cfg.CONF.set_override("firewall_driver", "nova.virt.firewall.NoopFirewallDriver")
    cfg.CONF.set_override("instances_path", str(site.directory))
    cfg.CONF.set_override("connection_uri", "test:///default", "libvirt")
    virtapi = site.machines["a"].manager.virtapi
    shim = driver.extend(
        nova_driver.load_compute_driver(virtapi, "libvirt.LibvirtDriver")
    )
    with pytest.raises(Exception, match="XML error"):
        shim._create_domain_and_network(
            admin, "<nonsense/>", instance, [], None, destroy_disks_on_failure=True
        )
    assert disk.exists() == kept


@without_claims
def test_a_cold_migration_that_could_go_anywhere_is_refused(open_site):
    site = open_site(2, {"uniserver_drain": {"cold_migration": True}}, recovery=True)
    server = site.boot(3, host="a")
    site.admin.act(server, "os-stop")
    site.await_server(server, "SHUTOFF")
    site.make_unreliable("a")
    site.await_event(Kind.STRANDED, reason="stopped", server=server)
    assert site.migrations() == []


@without_claims
def test_beside_a_second_scheduler_nobody_is_evicted(open_site):
    site = open_site(1, vcpus=4)
    site.fill("a", 0, vcpus=4)
    other = service.Service.create(host="other", binary="nova-scheduler")
    other.start()
    # Its heartbeat stays fresh, but all requests go to ours.
    other.stop()
    assert site.refuses(3)
    assert site.events_of(Kind.NO_ROOM, "other", reason="second_scheduler")
    assert site.evicted() == set()
    with pytest.raises(BadInput, match="preempt_on: must be empty"):
        type(site.scheduler)(host="scheduler")
