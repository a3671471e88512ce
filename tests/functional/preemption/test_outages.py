"""Cinder, Neutron, the disks or the host fail during an eviction or a restore."""

import threading

import pytest
from nova import context, objects
from nova.compute.manager import ComputeManager

from nova_uniserver.compute.migration import volumes
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.backends import Backends
from tests.functional.faults import fail_while
from tests.functional.machine import MachineDriver

pytestmark = releases.CLAIMS


@pytest.fixture
def backends(monkeypatch):
    return Backends(monkeypatch)


@pytest.fixture
def site(small, backends):
    return backends.serve(small())


def evict(site):
    """Evict whatever fills the host, and free the room again."""
    site.delete(site.boot(3, vcpus=4))


def snapshots(site):
    return [each for each in site._nova.images.values() if "shelved" in each["name"]]


def image(server):
    return objects.Instance.get_by_uuid(context.get_admin_context(), server).image_ref


def failed_restores(server):
    admin = context.get_admin_context()
    actions = objects.InstanceActionList.get_by_instance_uuid(admin, server)
    return [each for each in actions if each.action == "unshelve" and each.message]


@pytest.mark.parametrize("root", [True, False])
def test_an_eviction_ends_while_cinder_is_down(site, backends, root):
    victim = backends.boot(0, root=root)
    backends.cinder.go_down()
    newcomer = site.boot(3, vcpus=4)
    assert site.status(victim) == "SHELVED_OFFLOADED"
    site.add("b", vcpus=4)
    site.start_recovery()
    site.await_event(Kind.STRANDED, reason="start_failed", server=victim)
    backends.cinder.come_back()
    backends.await_only_on(victim, "b")
    assert site.runs(newcomer)


def test_cinder_comes_back_just_before_nova_attaches_a_victims_volume(
    site, backends, monkeypatch
):
    victim = backends.boot(0)
    backends.cinder.go_down()
    site.boot(3, vcpus=4)
    prepare = volumes.prepare_to_attach

    def as_the_outage_ends(*args, **more):
        try:
            prepare(*args, **more)
        finally:
            backends.cinder.come_back()

    monkeypatch.setattr(volumes, "prepare_to_attach", as_the_outage_ends)
    site.add("b", vcpus=4)
    site.start_recovery()
    backends.await_only_on(victim, "b")


def test_an_offload_that_breaks_off_is_undone(site, backends, monkeypatch):
    """Nova has unbound its port, removed its guest and released its volume by then."""
    victim, outage = backends.boot(0), threading.Event()
    tracker = type(site.machines["a"].manager.rt)
    fail_while(
        monkeypatch, outage, tracker, "delete_allocation_for_shelve_offloaded_instance"
    )

    def define_and_start(driver, context, instance, *args, **more):
        driver.spawn(context, instance, None, None, None, None)

    # As libvirt's driver does in a hard reboot.
    monkeypatch.setattr(MachineDriver, "reboot", define_and_start)
    outage.set()
    assert site.refuses(3, vcpus=4)
    assert backends.state(victim)["exports"] == set()
    site.start_recovery()
    backends.await_only_on(victim, "a")


@pytest.mark.parametrize("down", ["cinder", "neutron", "disks", "disks and cinder"])
def test_a_restore_is_tried_until_the_outage_ends(site, backends, monkeypatch, down):
    victim, disks = backends.boot(0, root=False), threading.Event()
    booted_from, spawn = image(victim), MachineDriver.spawn
    evict(site)

    def spawn_if_the_disks_answer(*args, **more):
        if disks.is_set():
            if "cinder" in down:
                # Nova's own clean-up then fails too.
                backends.cinder.go_down()
            raise OSError("Ceph does not answer")
        spawn(*args, **more)

    monkeypatch.setattr(MachineDriver, "spawn", spawn_if_the_disks_answer)
    if down == "cinder":
        backends.cinder.go_down()
    elif down == "neutron":
        claim = type(site.machines["a"].manager.rt).instance_claim
        begun = []

        def claim_as_neutron_fails(*args):
            begun.append(begun or backends.neutron.outage.set())
            return claim(*args)

        tracker = site.machines["a"].manager.rt
        monkeypatch.setattr(type(tracker), "instance_claim", claim_as_neutron_fails)
    else:
        disks.set()
    site.start_recovery()
    # The compute API shows no server while Neutron is down.
    wait_until(lambda: failed_restores(victim), "a restore to fail")
    assert len(snapshots(site)) == 1
    disks.clear()
    backends.cinder.come_back()
    backends.neutron.outage.clear()
    backends.await_only_on(victim, "a")
    wait_until(lambda: not snapshots(site), "the snapshot to go")
    assert image(victim) == booted_from
    site.await_true_allocations()


@pytest.mark.parametrize(
    ("owner", "step", "restores"),
    [
        (ComputeManager, "_unshelve_instance_key_scrub", 2),
        (MachineDriver, "spawn", 2),
        (ComputeManager, "_delete_snapshot_of_shelved_instance", 1),
        (ComputeManager, "_unshelve_instance_key_restore", 1),
    ],
)
def test_the_host_dies_during_a_restore(
    site, backends, monkeypatch, owner, step, restores
):
    victim = backends.boot(0, root=False)
    booted_from, dead, original = image(victim), threading.Event(), getattr(owner, step)
    evict(site)
    unshelve, closed = ComputeManager.unshelve_instance, threading.Event()
    site._stack.callback(closed.set)

    def die_once(*args, **more):
        if dead.is_set():
            return original(*args, **more)
        dead.set()
        closed.wait()
        raise SystemExit

    def in_a_thread_of_its_own(*args, **more):
        """Let the service stop, and keep the lock that a dead process would free."""
        with monkeypatch.context() as patch:
            patch.setattr("nova.utils.synchronized", lambda *a, **k: lambda f: f)
            threading.Thread(
                target=unshelve, args=args, kwargs=more, daemon=True
            ).start()
            dead.wait(60)

    monkeypatch.setattr(owner, step, die_once)
    monkeypatch.setattr(ComputeManager, "unshelve_instance", in_a_thread_of_its_own)
    site.start_recovery()
    assert dead.wait(60)
    monkeypatch.setattr(ComputeManager, "unshelve_instance", unshelve)
    machine = site.machines["a"]
    site.stop(machine, cleanly=False)
    machine.lose_guests()
    machine.boot()
    site.start(machine)

    backends.await_only_on(victim, "a")
    assert site.runs(victim)
    assert site.actions(victim).count("unshelve") == restores
    wait_until(lambda: not snapshots(site), "the snapshot to go")
    assert image(victim) == booted_from


def test_a_victim_restarts_after_the_outage_that_broke_its_shelve(
    site, backends, monkeypatch
):
    victim, outage = backends.boot(0, root=False), threading.Event()
    monkeypatch.setattr(
        MachineDriver, "reboot", lambda d, c, i, *args, **more: d.power_on(c, i, None)
    )
    for call in ("snapshot", "reboot"):
        fail_while(monkeypatch, outage, MachineDriver, call)
    outage.set()
    assert site.refuses(3, vcpus=4)
    site.start_recovery()
    site.await_event(Kind.STRANDED, reason="start_failed", server=victim)
    outage.clear()
    wait_until(lambda: site.runs(victim), "its restart")
    backends.await_only_on(victim, "a")


def test_the_recovery_service_deletes_a_shelved_victims_leftover(site, backends):
    victim = backends.boot(0)
    site.boot(3, vcpus=4)
    backends.cinder.leave(victim, "a")
    site.start_recovery()
    site.await_event(Kind.REPAIRED, reason="attachment_left_behind", server=victim)
    assert backends.state(victim)["attachments"] == [(None, "reserved", True)]
