"""A host that has died with its BMC is blocklisted in a real Ceph cluster.

Nova's guests are pretended. Each has a real client that watches and locks its images.
"""

import errno
import threading

import pytest
from nova import context, objects
from nova.compute import power_state

from nova_uniserver.cloud.marks import no_guests
from nova_uniserver.compute.guests.store import DiskStore
from nova_uniserver.demo import endpoints, fake_bmc
from nova_uniserver.demo.cloud import WATCHFUL, merged
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Deposed
from nova_uniserver.policy.recovery.probes import Reply
from nova_uniserver.recovery.detection import probe
from nova_uniserver.recovery.fencing.blocklist import blocks, ceph
from nova_uniserver.reporting.events import Kind
from tests import command
from tests.ceph_cluster import MONITOR, POOL, CephCluster
from tests.functional import backends, releases
from tests.functional.machine import MachineDriver
from tests.functional.recovery.cluster import SOON_DOWN
from tools.labcloud.plan import write_ini

pytestmark = releases.CLAIMS


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    with CephCluster(tmp_path_factory.mktemp("ceph")) as started:
        yield started


class Site:
    """Host a has a BMC, and a device that blocklists. Host b takes its servers."""

    def __init__(self, cluster, storage):
        self.cluster, self.storage, self.host = cluster, storage, storage.host()
        self.bmc, self.clients = cluster.machines["a"].bmc, {}
        self.devices = cluster.directory / "with-ceph"
        self.options = {"uniserver_fencing": {"devices_file": str(self.devices)}}
        self.wire(self.host.address)

    def wire(self, address, **more):
        section = self.storage.section("a", address, **more)
        self.devices.write_text(fake_bmc.devices([self.bmc]) + section)

    def boot(self, **more):
        return self.connect(self.cluster.boot(3, host="a", **more))

    def connect(self, server, *images, host=None):
        images = images or [self.storage.image(f"{server}_disk")]
        self.clients[server] = (host or self.host).guest(*images)
        return server

    def watch(self):
        self.cluster.watch(self.options, trusted=["a"])
        wait_until(lambda: len(self.cluster.marks().trust["a"].devices) == 2, "trust")

    def lose_power(self):
        self.bmc.break_bmc()
        self.kill_clients()
        self.cluster.die("a")

    def kill_clients(self):
        for each in self.clients.values():
            each.kill()

    def cut_off(self):
        """Cut the host and its BMC off, while its guests and its service go on."""
        self.bmc.break_bmc()
        self.bmc.stop_answering()
        self.host.cut()
        self.cluster.silence("a")

    def reconnect(self):
        self.host.heal()
        service = self.cluster._services["a"]
        service.servicegroup_api.join("a", service.topic, service)

    @property
    def blocked(self):
        return bool(self.storage.block_end(self.host.address))

    def await_no_block(self):
        wait_until(lambda: not self.cluster.marks().blocks, "the block's mark to go")
        assert not self.blocked

    def await_stranded(self, server, reason):
        self.cluster.await_event(Kind.STRANDED, reason=reason, server=server)
        assert not self.cluster.evacuations(server)

    def configuration(self):
        login = {
            "auth_type": "v3password",
            "auth_url": endpoints.KEYSTONE,
            "user_id": endpoints.SERVICE_USER,
            "password": "none",
            "project_id": "service",
        }
        query = {"probe_command": fake_bmc.probe_command(self.cluster.directory)}
        own = {
            "uniserver_auth": login,
            "uniserver_fencing": query | {"probe_ports": ""},
        }
        path = self.cluster.directory / "controller.conf"
        return write_ini(path, merged(WATCHFUL, own, self.options))

    def check(self):
        rows = command.run("check", "--config-file", self.configuration()).result
        return next(row["result"] for row in rows if row["check"] == "blocklist")


@pytest.fixture
def open_site(open_cluster, storage, monkeypatch):
    monkeypatch.setattr(blocks, "WATCH_WAIT", 6)
    monkeypatch.setattr(blocks, "IN_DOUBT", 0)
    create = DiskStore.__init__

    def in_ceph(store, *args, **more):
        create(store, *args, **more)
        store.name = f"rbd:{POOL}@{storage.fsid}"

    monkeypatch.setattr(DiskStore, "__init__", in_ceph)

    def start(before_hosts=lambda _: None):
        cluster = open_cluster(0, SOON_DOWN)
        before_hosts(cluster)
        for name in "ab":
            cluster.add(name)
        return Site(cluster, storage)

    return start


@pytest.fixture
def site(open_site):
    return open_site()


def test_its_servers_come_back_and_it_rejoins_without_reaching_ceph(site, monkeypatch):
    cluster, server = site.cluster, site.boot()
    site.watch()
    site.lose_power()
    cluster.await_evacuation(server)
    cluster.await_event(Kind.FENCED, reason="blocklisted", host="a")
    assert site.blocked

    destroy, states = MachineDriver.destroy, []
    shutdown = type("ConnectionShutdown", (OSError,), {"__module__": "rbd"})

    def calling_ceph(driver, *args, **more):
        """As libvirt's driver does for a server that has been deleted."""
        states.append(site.blocked)
        if states[-1]:
            raise shutdown(errno.ESHUTDOWN, "it is blocklisted")
        destroy(driver, *args, **more)

    monkeypatch.setattr(MachineDriver, "destroy", calling_ceph)
    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert (states[0], states[-1], cluster.machines["a"].guests) == (True, False, {})
    site.await_no_block()


@pytest.mark.parametrize("word", ["bmc", "operator"])
def test_a_server_with_a_disk_elsewhere_stays_until_the_host_is_known_to_be_off(
    open_site, monkeypatch, word
):
    cloud, connections = backends.Backends(monkeypatch), {}
    iscsi = backends.Attachment.connection
    monkeypatch.setattr(
        backends.Attachment,
        "connection",
        lambda each: iscsi(each) and iscsi(each) | connections.get(each.server, {}),
    )
    site = open_site(cloud.serve)
    cluster, storage = site.cluster, site.storage

    def on_volume(monitor=None):
        server = cloud.boot(host="a", networks="none")
        if monitor:
            name = storage.image()
            rbd = {"driver_volume_type": "rbd", "name": name, "hosts": [monitor]}
            connections[server] = rbd
            site.connect(server, name)
        return server

    covered = on_volume(MONITOR)
    site.watch()
    elsewhere = [on_volume(), on_volume("198.51.100.1"), site.boot(config_drive=True)]
    site.lose_power()
    cluster.await_evacuation(covered)
    for server in elsewhere:
        site.await_stranded(server, "disk_not_blocklisted")

    if word == "bmc":
        for name in ("on", "bmc-dead"):
            (site.bmc.path / name).unlink(missing_ok=True)
    else:
        cluster.order("a", "--confirm-off")
    cluster.await_evacuation(*elsewhere)
    assert site.blocked
    cluster.power_on("a")
    cluster.await_rejoined("a")
    site.await_no_block()


def test_a_host_that_renews_its_watches_is_not_blocklisted(site):
    cluster, server = site.cluster, site.boot()
    site.watch()
    site.bmc.break_bmc()
    cluster.die("a")
    cluster.await_event(Kind.FENCE_FAILED, reason="device_failed", host="a")
    cluster.assert_untouched(server)
    assert not site.blocked
    site.kill_clients()
    cluster.await_evacuation(server)


def test_an_order_blocklists_no_host_whose_kernel_replies(site, monkeypatch):
    cluster, server = site.cluster, site.boot()
    site.watch()
    refusal = {"22": Reply.REFUSAL}
    monkeypatch.setattr(probe, "replies", lambda hosts, _: [refusal for _ in hosts])
    site.lose_power()
    cluster.order("a")
    cluster.await_event(Kind.FENCE_FAILED, reason="device_failed", host="a")
    cluster.assert_untouched(server)
    assert not site.blocked


def test_a_guest_that_uses_another_address_stays(site):
    cluster, covered = site.cluster, site.boot()
    site.watch()
    other = site.connect(cluster.boot(3, host="a"), host=site.storage.host())
    del site.clients[other]
    site.lose_power()
    cluster.await_evacuation(covered)
    site.await_stranded(other, "disk_in_use")


def test_a_wrong_address_earns_no_trust_and_is_never_blocklisted(site):
    cluster, server = site.cluster, site.boot()
    site.wire(wrong := "198.51.100.30")
    cluster.watch(site.options, trusted=["a"])
    cluster.await_event(Kind.FENCE_DEVICE, reason="wrong_address", host="a")
    assert site.check() == "failure"
    site.lose_power()
    cluster.await_event(Kind.FENCE_FAILED, reason="device_failed", host="a")
    cluster.assert_untouched(server)
    assert not site.storage.block_end(wrong)


def test_check_wants_a_guest_the_rights_and_no_entry(site):
    assert site.check() == "warning"
    site.boot()
    assert site.check() == "success"
    site.wire(site.host.address, user="nova")
    assert site.check() == "failure"
    site.wire(site.host.address)
    site.storage.operator("add", site.host.address)
    assert site.check() == "failure"


def test_fence_test_blocklists_nothing(site):
    cluster = site.cluster

    def result():
        # The BMC's level then fails before it has switched anything.
        site.bmc.break_bmc()
        words = ("fence", "test", "a", "--config-file", site.configuration())
        before = site.storage.command("osd dump")["blocklist"]
        _, (_, row) = cluster.command(*words)
        assert site.storage.command("osd dump")["blocklist"] == before
        (site.bmc.path / "bmc-dead").unlink()
        return row["result"]

    assert result() == "skipped"
    server = site.boot()
    site.watch()
    cluster.delete(server)
    assert result() == "passed"
    site.wire(site.host.address, user="nova")
    assert result() == "failed"


def test_a_host_that_returns_without_a_reboot_stays_blocklisted(site, monkeypatch):
    cluster, server = site.cluster, site.boot()
    staying = site.boot(config_drive=True)
    site.watch()
    # The block, not the power, keeps this copy harmless.
    machine = cluster.machines["a"]
    monkeypatch.setattr(machine, "running", set)
    site.cut_off()
    cluster.await_evacuation(server)

    site.reconnect()
    cluster.await_event(Kind.WAITING, reason="still_blocklisted", host="a")
    assert not site.clients[server].can_write(f"{POOL}/{server}_disk")

    # Its service removes the copy of the server that has left, but not the other.
    cluster.stop(machine, cleanly=False)
    cluster.power_on("a")
    wait_until(lambda: server not in machine.guests, "the clean-up")
    cluster.await_heartbeat_polls(6)
    assert machine.guests[staying].state == power_state.RUNNING
    assert site.blocked
    assert cluster.service("a")["forced_down"]

    machine.lose_guests()
    cluster.await_rejoined("a")
    site.await_no_block()


def test_an_old_word_of_the_host_lifts_no_block(site, monkeypatch):
    cluster, server = site.cluster, site.boot()
    site.watch()
    monkeypatch.setattr(cluster.machines["a"], "running", set)
    site.cut_off()
    cluster.await_evacuation(server)
    admin = context.get_admin_context()
    node = objects.ComputeNode.get_by_host_and_nodename(admin, "a", "a")
    node.cpu_info = no_guests.attach(node.cpu_info)
    node.save()
    site.reconnect()
    cluster.await_event(Kind.WAITING, reason="still_blocklisted", host="a")
    cluster.await_heartbeat_polls(3)
    assert site.blocked

    # Nor does a flag that an operator has cleared, which older releases allow.
    service = objects.Service.get_by_compute_host(admin, "a")
    service.forced_down = False
    service.save()
    cluster.await_heartbeat_polls(4)
    assert site.blocked
    site.storage.operator("rm", site.host.address)
    wait_until(lambda: not cluster.marks().records, "the recovery to end")


def test_no_server_leaves_once_the_block_is_gone_or_is_not_ours(site):
    cluster, server = site.cluster, site.boot()
    site.watch()
    cluster.set_service("b", status="disabled")
    site.lose_power()
    cluster.await_server(server, "ERROR")
    for verb in ("rm", "add"):
        site.storage.operator(verb, site.host.address)
    end = site.storage.block_end(site.host.address)
    cluster.await_heartbeat_polls(5)
    cluster.set_service("b", status="enabled")
    cluster.await_event(Kind.FENCE_FAILED, reason="host_may_be_on", host="a")
    assert cluster.host(server) == "a"

    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert site.storage.block_end(site.host.address) == end


@pytest.mark.parametrize("host", ["stays_dead", "returns"])
def test_a_successor_takes_over_a_block(site, monkeypatch, host):
    cluster, server, killed = site.cluster, site.boot(), threading.Event()
    site.watch()

    def kill(*_):
        cluster.recovery.stop()
        killed.set()
        raise Deposed("it has been killed")

    with monkeypatch.context() as patch:
        patch.setattr(ceph, "spread", kill)
        site.cut_off() if host == "returns" else site.lose_power()
        assert killed.wait(60)
    assert site.blocked
    if host == "returns":
        site.reconnect()
    cluster.start_recovery(site.options)
    if host == "returns":
        site.await_no_block()
        cluster.await_event(Kind.GUEST_DOWN, reason="was_blocklisted", host="a")
        cluster.assert_untouched(server)
    else:
        cluster.await_evacuation(server)


def test_a_block_is_spread_to_disks_that_were_unreadable_when_it_was_added(
    site, monkeypatch
):
    server, spread, seen = site.boot(), ceph.spread, []
    site.watch()
    add = blocks.Blocklist.add

    def add_and_forget(self, *arguments):
        add(self, *arguments)
        self._guests.clear()
        seen.clear()

    def record(device, images, timeout):
        seen.extend(images := list(images))
        spread(device, images, timeout)

    monkeypatch.setattr(blocks.Blocklist, "add", add_and_forget)
    monkeypatch.setattr(ceph, "spread", record)
    site.lose_power()
    site.cluster.await_evacuation(server)
    assert any(server in image for image in seen)


def test_a_block_that_arrives_after_the_heartbeat_is_lifted(site, monkeypatch):
    cluster, server = site.cluster, site.boot()
    add = ceph.add
    monkeypatch.setattr(blocks, "IN_DOUBT", 3600)

    def late(device):
        site.reconnect()
        cluster.await_event(Kind.RECOVERED, reason="heartbeat_back", host="a")
        cluster.await_heartbeat_polls(4)
        add(device)

    monkeypatch.setattr(ceph, "add", late)
    site.watch()
    site.cut_off()
    cluster.await_event(Kind.RELEASED, reason="heartbeat_back", host="a")
    monkeypatch.setattr(blocks, "IN_DOUBT", 0)
    site.await_no_block()
    cluster.assert_untouched(server)
