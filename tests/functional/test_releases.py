"""What must hold on every release, although each needs another way to it."""

import json
import os
from pathlib import Path

import pytest
from nova import service

from nova_uniserver.compat import abilities
from nova_uniserver.compute import state_file
from nova_uniserver.demo.machine import Machine
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import BadInput
from nova_uniserver.reporting.events import Kind
from tests.unit.sources.sysfs import Sysfs

STATE = Path(__file__).with_name("state-as-written.json")
without_claims = pytest.mark.skipif(
    abilities.CLAIMS, reason="this release lacks the need: its scheduler claims"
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
    assert json.loads(path.read_text()) == saved


def test_two_drains_do_not_take_the_same_room(open_site):
    site = open_site(3, {"uniserver": {"max_unreliable_share": 1}}, vcpus=4)
    servers = {name: site.boot(3, vcpus=4, host=name) for name in "ab"}
    for name, server in servers.items():
        site.machines[name].restless.add(server)
    site.make_unreliable("a", "b")
    refused = site.await_event(Kind.WAITING, "no Reliable host has room").server
    ((source, server),) = ((n, s) for n, s in servers.items() if s != refused)
    for name in servers:
        site.machines[name].calm_down()
    assert site.await_move(server, source) == "c"
    assert set(site.machines["c"].guests) == {server}


def test_a_read_that_hangs_in_the_kernel_stops_nothing_else(open_site):
    site, machine = open_site(0), Machine("a")
    machine.has_error_call = False
    sysfs = Sysfs(site.directory / "sys")
    sysfs.controller()
    site.start(machine, {"uniserver_sources": {"timeout": 0.5}})
    pipe = site.directory / "pipe"
    os.mkfifo(pipe)
    # While it is open and empty, each read of it waits.
    writer = os.open(pipe, os.O_RDWR)
    try:
        pipe.replace(sysfs.edac / "mc/mc0/ce_count")
        site.await_event(Kind.BLIND, "no answer within")
        assert site.host(site.boot(0)) == "a"
    finally:
        (sysfs.edac / "mc/mc0/ce_count").unlink()
        os.close(writer)


@without_claims
def test_a_cold_migration_that_could_go_anywhere_is_refused(open_site):
    with pytest.raises(BadInput, match="cold_migration: this Nova records"):
        open_site(1, {"uniserver_drain": {"cold_migration": True}})


@without_claims
def test_beside_a_second_scheduler_nobody_is_evicted(open_site):
    site = open_site(1, vcpus=4)
    site.fill("a", 0, vcpus=4)
    other = service.Service.create(host="other", binary="nova-scheduler")
    other.start()
    # Its heartbeat stays fresh, but all requests go to ours.
    other.stop()
    assert site.refuses(3)
    assert site.told(Kind.NO_ROOM, "a scheduler runs on other too")
    assert site.evicted() == set()
    with pytest.raises(BadInput, match="preempt_on: must be empty"):
        type(site.scheduler)(host="scheduler")
