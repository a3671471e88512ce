"""A host dies in the middle of a resize."""

import dataclasses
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
from nova_uniserver.demo.machine import MachineDriver
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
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

    def __init__(self, open_ward, monkeypatch, folder, store="rbd:vms", hosts=3):
        connected.prepare(monkeypatch)
        options = {"uniserver": {"disk_store": store}}
        self.ward = open_ward(hosts, options | {"DEFAULT": {"instances_path": folder}})
        self.disk, self._patch = RootDisk(), monkeypatch.setattr
        self._imitate_libvirt()
        self.server = connected.boot(self.ward)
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
        ward, flavor = self.ward, self.ward.admin.flavor(1, NEW)
        others = set(ward.machines) - {"a", "b"}
        for host in others:
            ward.set_service(host, status="disabled")
        ward.admin.act(self.server, "resize", {"flavorRef": flavor})
        if then:
            ward.await_server(self.server, "VERIFY_RESIZE")
            ward.admin.act(self.server, then)
        assert self._reached.wait(60)
        for host in others:
            ward.set_service(host, status="enabled")

    def kill(self, *hosts):
        """The request that was held back then waits in a dead host's queue."""
        self.ward.watch({"uniserver_fencing": {"max_silent": 2, "max_silent_share": 1}})
        for host in hosts:
            # A clean stop would wait for the resize.
            self.ward.machines[host].manager._end_pending_dest_resize_task(self.server)
        self.ward.die(*hosts)
        for send in self._late:
            send()

    def bring_back(self, *hosts):
        for host in hosts:
            self.ward.power_on(host)
            self.ward.await_rejoined(host)
        if self._late:
            self.ward.await_event(
                Kind.REFUSED, reason="server_moved_on", server=self.server
            )

    def sweep(self):
        for name in self.ward._services:
            manager = self.ward.machines[name].manager
            manager._end_broken_resizes(context.get_admin_context())

    def assert_ended(self, status, vcpus, record):
        ward, server = self.ward, self.server
        self.sweep()
        view, host = ward.admin.server(server), ward.host(server)
        assert (view["status"], view[TASK]) == (status, None), ward.story()
        assert view["flavor"]["vcpus"] == vcpus
        assert ward.running_on(server) == [host]
        assert ward.copies(server) == [host] * (status == "ACTIVE")
        ward.await_true_allocations()
        assert ward.used_vcpus() == {host: vcpus}
        assert ward.statuses(server)[0] == record
        assert connected.hosts(server) == ([host], [host])
        assert not self.disk.snapshots
        assert not self.renamed.exists()
        instance = objects.Instance.get_by_uuid(context.get_admin_context(), server)
        assert (instance.old_flavor, instance.new_flavor) == (None, None)


@pytest.fixture
def open_resize(open_ward, monkeypatch, tmp_path):
    return lambda **more: Resize(open_ward, monkeypatch, str(tmp_path), **more)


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
    ward, server = resize.ward, resize.server
    resize.break_at(step)
    resize.begin(then)
    source = ward.host(server)
    resize.kill(*dead)
    ward.await_rescue(server, source=source)
    ward.await_event(Kind.EVACUATED, server=server)
    assert ward.evacuations(server) == 1

    resize.bring_back(*dead)
    resize.assert_ended("ACTIVE", vcpus, record)
    # Only the source can have died in the middle of a rollback.
    assert resize.disk.rollbacks == (record == "reverted")


def test_one_that_was_off_is_never_started(open_resize, monkeypatch):
    # Its old host, which still has its guest defined, is the only one left.
    resize = open_resize(hosts=2)
    ward, server = resize.ward, resize.server
    ward.admin.act(server, "os-stop")
    ward.await_server(server, "SHUTOFF")
    spawn, started = MachineDriver.spawn, []

    def spawn_and_look(driver, *args, **more):
        spawn(driver, *args, **more)
        started.extend(driver.machine.running())

    monkeypatch.setattr(MachineDriver, "spawn", spawn_and_look)
    resize.break_at("revert_resize")
    resize.begin("revertResize")
    resize.kill("b")
    ward.await_event(Kind.EVACUATED, server=server)
    resize.bring_back("b")
    resize.assert_ended("SHUTOFF", NEW, "confirmed")
    assert (ward.host(server), ward.evacuations(server), started) == ("a", 1, [])


def test_one_whose_disks_are_files_is_stranded_and_the_commands_say_so(open_resize):
    resize = open_resize(store="nfs")
    ward, server = resize.ward, resize.server
    resize.break_at("migrate_disk_and_power_off")
    resize.begin()
    resize.kill("a")
    ward.await_event(Kind.STRANDED, "a resize has begun", server=server)
    (row,) = ward.command("server", "list")[1]
    assert row["status"] == "stranded"
    assert not ward.evacuations(server)


def test_its_host_returns_after_it_has_found_no_other(open_resize):
    resize = open_resize(hosts=2)
    ward, server = resize.ward, resize.server
    resize.break_at("finish_resize")
    resize.begin()
    ward.set_service("a", status="disabled")
    resize.kill("b")
    ward.await_event(Kind.STRANDED, "no host has room", server=server)
    resize.bring_back("b")
    ward.await_server(server, "ACTIVE")
    resize.assert_ended("ACTIVE", NEW, "confirmed")
    assert ward.host(server) == "b"


def test_the_source_dies_as_a_revert_has_destroyed_the_guest(open_resize):
    resize = open_resize()
    ward, server = resize.ward, resize.server
    resize.break_at("finish_revert_resize")
    resize.begin("revertResize")
    resize.sweep()
    assert not ward.copies(server)
    resize.kill("a")
    wait_until(lambda: ward.service("a")["forced_down"], "the fence")
    resize.sweep()
    assert ward.copies(server) == ["b"]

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
    ward, server = resize.ward, resize.server
    resize.break_at("finish_revert_resize")
    resize.begin("revertResize")
    resize.kill("a")
    wait_until(lambda: ward.service("a")["forced_down"], "the fence")
    resize.sweep()
    ward.await_event(
        Kind.STRANDED, reason="source_would_revert", server=server, host="b"
    )
    assert not ward.copies(server)


def test_it_stays_on_an_older_destination_that_could_finish_the_resize(
    older_release, open_resize
):
    resize = open_resize()
    resize.break_at("finish_resize")
    resize.begin()
    resize.kill("b")
    resize.ward.await_event(Kind.STRANDED, "older release", server=resize.server)
    assert not resize.ward.evacuations(resize.server)


def test_its_owner_starts_it_if_the_host_has_no_login_for_cinder(
    open_resize, monkeypatch
):
    resize, prepare = open_resize(), volumes.prepare_to_attach
    ward, server = resize.ward, resize.server

    def only_with_a_user(manager, asker, *args, **more):
        if not asker.user_id:
            raise cinder_errors.Unauthorized(401)
        prepare(manager, asker, *args, **more)

    monkeypatch.setattr(volumes, "prepare_to_attach", only_with_a_user)
    resize.break_at("finish_revert_resize")
    resize.begin("revertResize")
    resize.kill("a")
    wait_until(lambda: ward.service("a")["forced_down"], "the fence")
    resize.sweep()
    ward.await_event(
        Kind.STRANDED, reason="connection_refused", server=server, host="b"
    )
    resize.sweep()
    ward.admin.act(server, "os-start")
    ward.await_server(server, "ACTIVE")
    resize.bring_back("a")
    resize.assert_ended("ACTIVE", NEW, "confirmed")


def test_a_revert_to_a_dead_source_is_refused(open_resize):
    resize = open_resize(hosts=2)
    ward, server = resize.ward, resize.server
    ward.admin.act(server, "resize", {"flavorRef": ward.admin.flavor(1, NEW)})
    ward.await_server(server, "VERIFY_RESIZE")
    resize.kill("a")
    wait_until(lambda: ward.service("a")["forced_down"], "the fence")
    ward.admin.act(server, "revertResize")
    ward.await_event(Kind.REFUSED, reason="source_down", server=server, host="b")
    assert (ward.status(server), ward.copies(server)) == ("VERIFY_RESIZE", ["b"])

    resize.bring_back("a")
    resize.sweep()
    assert resize.renamed.exists()
    ward.admin.act(server, "revertResize")
    ward.await_server(server, "ACTIVE")
    assert ward.copies(server) == ["a"]
