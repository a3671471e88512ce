"""What has been reported and has ended is reported again when it comes back."""

import threading

from nova import objects

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional.machine import MachineDriver


def test_each_outage_that_stops_evacuations_is_reported(open_cluster, monkeypatch):
    cluster = open_cluster(2, vcpus=1)
    (first,), (other,) = cluster.fill("a", 1, vcpus=1), cluster.fill("b", 3, vcpus=1)
    save, outage = objects.Service.save, threading.Event()

    def unless_the_conductor_is_down(service):
        if not (outage.is_set() and service.binary == "nova-conductor"):
            save(service)

    def reports():
        return len(cluster.events_of(Kind.WAITING, reason="control_plane_down"))

    monkeypatch.setattr(objects.Service, "save", unless_the_conductor_is_down)
    cluster.watch()
    cluster.die("a")
    cluster.await_server(first, "ERROR")
    outage.set()
    wait_until(reports, "the first report")
    outage.clear()
    cluster.delete(other)
    cluster.await_evacuation(first)
    assert reports() == 1
    outage.set()
    wait_until(lambda: reports() == 2, "the second report")


def test_each_failed_restore_of_a_victim_is_reported(open_site, monkeypatch):
    site = open_site(1, vcpus=1)
    (victim,) = site.fill("a", 0, vcpus=1)
    spawn, broken = MachineDriver.spawn, threading.Event()

    def spawn_unless_broken(driver, context, instance, *args, **more):
        if broken.is_set() and instance.uuid == victim:
            raise OSError("No space left on device")
        spawn(driver, context, instance, *args, **more)

    def alerts():
        return len(site.events_of(Kind.STRANDED, reason="start_failed", server=victim))

    monkeypatch.setattr(MachineDriver, "spawn", spawn_unless_broken)
    site.start_recovery()
    for count in (1, 2):
        broken.set()
        site.delete(site.boot(3))
        wait_until(lambda n=count: alerts() == n, f"alert {count}")
        broken.clear()
        site.await_server(victim, "ACTIVE")
