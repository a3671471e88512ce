"""A host dies in the middle of a resize."""

import dataclasses
import math
import sys
import threading
import types
from pathlib import Path

import pytest
from cinderclient import exceptions as cinder_errors
from nova import context, exception, objects
from nova.compute import power_state, rpcapi, utils
from nova.compute.manager import ComputeManager
from nova.virt import fake

from nova_uniserver.compute.agent import HostAgent
from nova_uniserver.compute.migration import volumes
from nova_uniserver.demo.client import TASK
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver
from tests.functional.recovery import connected

pytestmark = releases.BUSY_EVACUATION
OLD, NEW = 1, 2


class Killed(BaseException):
    """No handler of ours or Nova's catches it, so nothing is tidied up."""


class RootDisk:
    """As libvirt's driver presents an RBD image."""

    SUPPORTS_CLONE = True

    def __init__(self):
        self.snapshots, self.rollbacks = set(), 0

    def exists(self):
        return True

    def remove_snap(self, name, ignore_errors=False):
        self.snapshots.discard(name)

    def rollback_to_snap(self, name):
        if name not in self.snapshots:
            raise exception.SnapshotNotFound(snapshot_id=name)
        self.rollbacks += 1


class Resize:
    """A server that is resized from host a to host b, and from one VCPU to two."""

    #: False if update_resources_interval has switched Nova's audits off.
    audited = True

    def __init__(self, open_cluster, monkeypatch, folder, store="rbd:vms", hosts=3):
        connected.prepare(monkeypatch)
        options = {"uniserver": {"disk_store": store}}
        self.cluster = open_cluster(
            hosts, options | {"DEFAULT": {"instances_path": folder}}
        )
        self.disk, self._patch = RootDisk(), monkeypatch.setattr
        self._imitate_libvirt()
        self.server = connected.boot(self.cluster)
        self.renamed = Path(folder, f"{self.server}_resize")
        self._reached, self._late = threading.Event(), []

    def _imitate_libvirt(self):
        backend = types.SimpleNamespace(by_name=lambda *_: self.disk)
        self._patch(MachineDriver, "image_backend", backend, raising=False)
        self._skip_when_killed(utils.EventReporter, "__exit__")
        self._skip_when_killed(ComputeManager, "_delete_stashed_flavor_info")
        self._before("migrate_disk_and_power_off", lambda *_: self.renamed.mkdir())
        snapshot = lambda *_: self.disk.snapshots.add("nova-resize")  # noqa: E731
        self._before("finish_migration", snapshot)

        def define(driver, context, instance, *_):
            guest = fake.FakeInstance(
                instance.name, power_state.SHUTDOWN, instance.uuid
            )
            driver.instances.setdefault(instance.uuid, guest)

        self._before("power_on", define)

    def _skip_when_killed(self, owner, name):
        """Python runs a finally clause, which a host that has died does not."""
        original = getattr(owner, name)

        def unless_killed(*args):
            return not isinstance(sys.exception(), Killed) and original(*args)

        self._patch(owner, name, unless_killed)

    def _before(self, method, step):
        original = getattr(MachineDriver, method)

        def both(*args, **more):
            step(*args)
            return original(*args, **more)

        self._patch(MachineDriver, method, both)

    def break_at(self, step):
        """Hold back a request, or kill the thread after a call of the driver."""
        owner = rpcapi.ComputeAPI if hasattr(rpcapi.ComputeAPI, step) else MachineDriver
        original = getattr(owner, step)

        def broken(*args, **more):
            if owner is MachineDriver:
                original(*args, **more)
                self._reached.set()
                raise Killed
            self._late.append(lambda: original(*args, **more))
            self._reached.set()

        self._patch(owner, step, broken)

    def begin(self, then=None):
        cluster, flavor = self.cluster, self.cluster.admin.flavor(1, NEW)
        others = set(cluster.machines) - {"a", "b"}
        for host in others:
            cluster.set_service(host, status="disabled")
        cluster.admin.act(self.server, "resize", {"flavorRef": flavor})
        if then:
            cluster.await_server(self.server, "VERIFY_RESIZE")
            cluster.admin.act(self.server, then)
        assert self._reached.wait(60)
        for host in others:
            cluster.set_service(host, status="enabled")

    def kill(self, *hosts):
        """The request that was held back then waits in a dead host's queue."""
        self.cluster.watch(
            {"uniserver_fencing": {"max_silent": 2, "max_silent_share": 1}}
        )
        for host in hosts:
            # In newer releases a clean stop would wait for the resize.
            manager = self.cluster.machines[host].manager
            if hasattr(manager, "_end_pending_dest_resize_task"):
                manager._end_pending_dest_resize_task(self.server)
        self.cluster.die(*hosts)
        for send in self._late:
            send()

    def bring_back(self, *hosts):
        for host in hosts:
            self.cluster.power_on(host)
            self.cluster.await_rejoined(host)
        if self._late:
            self.cluster.await_event(
                Kind.REFUSED, reason="server_moved_on", server=self.server
            )

    def sweep(self):
        for name in self.cluster._services:
            manager = self.cluster.machines[name].manager
            if self.audited:
                manager.update_available_resource(context.get_admin_context())
            else:
                manager.resizes._audited_at = -math.inf
            manager._end_broken_resizes(context.get_admin_context())

    def assert_ended(self, status, vcpus, record):
        cluster, server = self.cluster, self.server
        self.sweep()
        view, host = cluster.admin.server(server), cluster.host(server)
        assert (view["status"], view[TASK]) == (status, None), cluster.story()
        assert view["flavor"]["vcpus"] == vcpus
        assert cluster.running_on(server) == [host]
        assert cluster.copies(server) == [host] * (status == "ACTIVE")
        cluster.await_true_allocations()
        assert cluster.used_vcpus() == {host: vcpus}
        assert cluster.statuses(server)[0] == record
        assert connected.hosts(server) == ([host], [host])
        assert not self.disk.snapshots
        assert not self.renamed.exists()
        instance = objects.Instance.get_by_uuid(context.get_admin_context(), server)
        assert (instance.old_flavor, instance.new_flavor) == (None, None)


@pytest.fixture
def open_resize(open_cluster, monkeypatch, tmp_path):
    return lambda **more: Resize(open_cluster, monkeypatch, str(tmp_path), **more)


@pytest.mark.parametrize(
    ("step", "then", "dead", "vcpus", "record"),
    [
        ("resize_instance", None, "a", OLD, "error"),
        ("migrate_disk_and_power_off", None, "a", OLD, "error"),
        ("finish_resize", None, "b", OLD, "error"),
        ("finish_migration", None, "b", NEW, "error"),
        ("confirm_resize", "confirmResize", "ab", NEW, "confirmed"),
        ("revert_resize", "revertResize", "b", NEW, "confirmed"),
        ("finish_revert_migration", "revertResize", "a", OLD, "reverted"),
    ],
)
def test_it_is_evacuated_in_each_phase(open_resize, step, then, dead, vcpus, record):
    resize = open_resize()
    cluster, server = resize.cluster, resize.server
    resize.break_at(step)
    resize.begin(then)
    source = cluster.host(server)
    resize.kill(*dead)
    cluster.await_evacuation(server, source=source)
    cluster.await_event(Kind.EVACUATED, server=server)
    assert cluster.evacuations(server) == 1

    resize.bring_back(*dead)
    resize.assert_ended("ACTIVE", vcpus, record)
    # Only the source can have died in the middle of a rollback.
    assert resize.disk.rollbacks == (record == "reverted")


def test_one_that_was_off_is_never_started(open_resize, monkeypatch):
    # Its old host, which still has its guest defined, is the only one left.
    resize = open_resize(hosts=2)
    cluster, server = resize.cluster, resize.server
    cluster.admin.act(server, "os-stop")
    cluster.await_server(server, "SHUTOFF")
    spawn, started = MachineDriver.spawn, []

    def spawn_and_look(driver, *args, **more):
        spawn(driver, *args, **more)
        started.extend(driver.machine.running())

    monkeypatch.setattr(MachineDriver, "spawn", spawn_and_look)
    resize.break_at("revert_resize")
    resize.begin("revertResize")
    resize.kill("b")
    cluster.await_event(Kind.EVACUATED, server=server)
    resize.bring_back("b")
    resize.assert_ended("SHUTOFF", NEW, "confirmed")
    assert (cluster.host(server), cluster.evacuations(server), started) == ("a", 1, [])


def test_one_whose_disks_are_files_is_stranded_and_the_commands_say_so(open_resize):
    resize = open_resize(store="nfs")
    cluster, server = resize.cluster, resize.server
    resize.break_at("migrate_disk_and_power_off")
    resize.begin()
    resize.kill("a")
    cluster.await_event(Kind.STRANDED, reason="disks_in_transit", server=server)
    (row,) = cluster.command("server", "list")[1]
    assert row["status"] == "stranded"
    assert not cluster.evacuations(server)


def test_its_host_returns_after_it_has_found_no_other(open_resize):
    resize = open_resize(hosts=2)
    cluster, server = resize.cluster, resize.server
    resize.break_at("finish_resize")
    resize.begin()
    cluster.set_service("a", status="disabled")
    resize.kill("b")
    cluster.await_event(Kind.STRANDED, reason="no_valid_host", server=server)
    resize.bring_back("b")
    cluster.await_server(server, "ACTIVE")
    resize.assert_ended("ACTIVE", NEW, "confirmed")
    assert cluster.host(server) == "b"


@pytest.mark.parametrize("audited", [True, False], ids=["audited", "no audit"])
def test_the_source_dies_as_a_revert_has_destroyed_the_guest(open_resize, audited):
    resize = open_resize()
    resize.audited = audited
    cluster, server = resize.cluster, resize.server
    resize.break_at("finish_revert_resize")
    resize.begin("revertResize")
    resize.sweep()
    assert not cluster.copies(server)
    resize.kill("a")
    wait_until(lambda: cluster.service("a")["forced_down"], "the fence")
    resize.sweep()
    assert cluster.copies(server) == ["b"]

    resize.bring_back("a")
    resize.assert_ended("ACTIVE", NEW, "confirmed")
    assert not resize.disk.rollbacks


@pytest.fixture
def older_release(monkeypatch):
    summary = HostAgent.summary

    def without_the_promise(agent):
        return dataclasses.replace(summary(agent), drops_late_requests=False)

    monkeypatch.setattr(HostAgent, "summary", without_the_promise)


def test_no_guest_starts_while_an_older_source_could_finish_the_revert(
    older_release, open_resize
):
    resize = open_resize()
    cluster, server = resize.cluster, resize.server
    resize.break_at("finish_revert_resize")
    resize.begin("revertResize")
    resize.kill("a")
    wait_until(lambda: cluster.service("a")["forced_down"], "the fence")
    resize.sweep()
    cluster.await_event(
        Kind.STRANDED, reason="source_would_revert", server=server, host="b"
    )
    assert not cluster.copies(server)


def test_it_stays_on_an_older_destination_that_could_finish_the_resize(
    older_release, open_resize
):
    resize = open_resize()
    resize.break_at("finish_resize")
    resize.begin()
    resize.kill("b")
    resize.cluster.await_event(
        Kind.STRANDED, reason="request_queued", server=resize.server
    )
    assert not resize.cluster.evacuations(resize.server)


def test_its_owner_starts_it_if_the_host_has_no_login_for_cinder(
    open_resize, monkeypatch
):
    resize, prepare = open_resize(), volumes.prepare_to_attach
    cluster, server = resize.cluster, resize.server

    def only_with_a_user(manager, asker, *args, **more):
        if not asker.user_id:
            raise cinder_errors.Unauthorized(401)
        prepare(manager, asker, *args, **more)

    monkeypatch.setattr(volumes, "prepare_to_attach", only_with_a_user)
    resize.break_at("finish_revert_resize")
    resize.begin("revertResize")
    resize.kill("a")
    wait_until(lambda: cluster.service("a")["forced_down"], "the fence")
    resize.sweep()
    cluster.await_event(
        Kind.STRANDED, reason="connection_refused", server=server, host="b"
    )
    resize.sweep()
    cluster.admin.act(server, "os-start")
    cluster.await_server(server, "ACTIVE")
    resize.bring_back("a")
    resize.assert_ended("ACTIVE", NEW, "confirmed")


def test_a_revert_to_a_dead_source_is_refused(open_resize):
    resize = open_resize(hosts=2)
    cluster, server = resize.cluster, resize.server
    cluster.admin.act(server, "resize", {"flavorRef": cluster.admin.flavor(1, NEW)})
    cluster.await_server(server, "VERIFY_RESIZE")
    resize.kill("a")
    wait_until(lambda: cluster.service("a")["forced_down"], "the fence")
    cluster.admin.act(server, "revertResize")
    cluster.await_event(Kind.REFUSED, reason="source_down", server=server, host="b")
    assert (cluster.status(server), cluster.copies(server)) == ("VERIFY_RESIZE", ["b"])

    resize.bring_back("a")
    resize.sweep()
    assert resize.renamed.exists()
    cluster.admin.act(server, "revertResize")
    cluster.await_server(server, "ACTIVE")
    assert cluster.copies(server) == ["a"]
