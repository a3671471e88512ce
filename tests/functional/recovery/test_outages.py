"""Neutron, Cinder or Ceph is down during an evacuation."""

import errno
import threading

import pytest
from cinderclient import exceptions as cinder_errors
from keystoneauth1 import exceptions as keystone_errors
from nova import exception
from nova.volume import cinder

from nova_uniserver.compute.guests.store import DiskStore
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver
from tests.functional.recovery import connected

pytestmark = releases.PORT_RESOURCES
ONE_TRY = {"uniserver_evacuation": {"max_attempts": 1}}


class TimedOut(Exception):
    """As Ceph's binding raises it."""

    __module__, errno = "rados", errno.ETIMEDOUT


FAULTS = {
    "cinder-api": [
        (cinder.API, "attachment_create", exception.CinderConnectionFailed(reason=""))
    ],
    # Nova wraps this one in an error of its own.
    "cinder-volume": [
        (cinder.API, "attachment_update", cinder_errors.ClientException(500))
    ],
    "neutron": [
        (
            releases.NETWORK_API,
            "setup_instance_network_on_host",
            keystone_errors.ConnectFailure(),
        )
    ],
    "neutron-event": [
        (MachineDriver, "spawn", exception.VirtualInterfaceCreateException()),
        (releases.NETWORK_API, "list_ports", keystone_errors.ConnectFailure()),
    ],
    "ceph": [(DiskStore, "has_disk", TimedOut())],
    "ceph-in-qemu": [
        (MachineDriver, "spawn", RuntimeError("QEMU has exited")),
        (DiskStore, "probe", TimedOut()),
    ],
}


@pytest.fixture(autouse=True)
def _prepare(monkeypatch):
    connected.prepare(monkeypatch)


def fail(monkeypatch, faults):
    """Make the calls raise their errors, until the returned event is cleared."""
    outage = threading.Event()
    outage.set()

    def patch(owner, name, error):
        if owner is cinder.API:
            # Undoing a patch of its fixture's mock would put the mock back for good.
            owner, name = getattr(owner, name), "side_effect"
        original = getattr(owner, name)

        def unless_down(*args, **more):
            if outage.is_set():
                raise error
            return original(*args, **more)

        monkeypatch.setattr(owner, name, unless_down)

    for each in faults:
        patch(*each)
    return outage


@pytest.mark.parametrize("service", FAULTS)
def test_it_uses_up_no_attempt(open_cluster, monkeypatch, service):
    cluster = open_cluster(2, ONE_TRY)
    server = connected.boot(cluster)
    cluster.watch()
    outage = fail(monkeypatch, FAULTS[service])
    cluster.die("a")
    cluster.await_event(Kind.EVACUATION_FAILED, server=server)
    wait_until(lambda: cluster.statuses(server).count("cancelled") > 1, "a second try")
    outage.clear()

    cluster.await_event(Kind.EVACUATED, server=server)
    assert cluster.copies(server) == ["b"]
    assert connected.hosts(server) == (["b"], ["b"])
    cluster.await_true_allocations()


def test_a_refusal_is_no_outage(open_cluster, monkeypatch):
    cluster = open_cluster(2, ONE_TRY)
    server = connected.boot(cluster)
    cluster.watch()
    fail(monkeypatch, [(cinder.API, "attachment_update", cinder_errors.NotFound(404))])
    cluster.die("a")
    cluster.await_event(Kind.STRANDED, reason="too_many_failures", server=server)
