"""Hosts that are stopped on purpose, or disabled, or only partly dead."""

import contextlib
import shlex
import socket
import threading
from unittest import mock

import pytest
from nova import context, objects
from nova.compute import api

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.recovery.detection.nodes import Nodes
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.recovery.cluster import SOON_DOWN


def fencing(**options):
    return {"uniserver_fencing": options}


def shut_down(cluster, name):
    """Its services stop in order, and its power stays on."""
    machine = cluster.machines[name]
    cluster.stop(machine)
    machine.bmc.stop_answering()
    machine.lose_guests()


def test_a_clean_reboot_is_not_cut_short_though_libvirt_stops_first(cluster):
    server = cluster.boot(1, host="a")
    cluster.watch()
    driver = cluster.machines["a"].manager.driver
    with mock.patch.object(driver, "get_available_nodes", side_effect=ConnectionError):
        shut_down(cluster, "a")
    cluster.await_silence("a")
    cluster.await_heartbeat_polls()
    cluster.assert_untouched(server)

    # The announcement does not outlast the next start.
    cluster.power_on("a").join()
    wait_until(lambda: cluster.recovery.heartbeat_monitor.beating("a"), "its heartbeat")
    assert "STOPPED" not in cluster.admin.marks("a")
    cluster.die("a")
    cluster.await_evacuation(server)


def test_a_clean_shutdown_is_recovered_once_the_power_reads_off(cluster):
    server = cluster.boot(3, host="a")
    cluster.rack("r1", "a")
    cluster.watch()
    shut_down(cluster, "a")
    cluster.await_event(Kind.WAITING, reason="stopped_cleanly", host="a")
    (cluster.machines["a"].bmc.path / "on").unlink()
    cluster.await_evacuation(server)
    assert not (cluster.marks().racks["a"].quarantine or cluster.marks().fence_counts)


def test_a_reboot_that_outlasts_its_grace_is_fenced(cluster):
    server = cluster.boot(3, host="a")
    heartbeat_monitor = cluster.watch(fencing(shutdown_grace=8)).heartbeat_monitor
    shut_down(cluster, "a")
    wait_until(cluster.fences, "the fence")
    assert (
        wait_until(lambda: heartbeat_monitor.snapshot, "a poll").hosts["a"].quiet >= 8
    )
    cluster.await_evacuation(server)


def test_a_host_whose_libvirt_died_first_is_recovered(open_cluster):
    cluster = open_cluster(2)
    cluster.add("stock", stock=True)
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.silence("a", "stock")
    for name in ("a", "stock"):
        # As Nova's libvirt driver does it.
        service = objects.Service.get_by_compute_host(context.get_admin_context(), name)
        service.disabled = True
        service.disabled_reason = "AUTO: Connection to libvirt lost: 1"
        service.save()
    cluster.machines["stock"].bmc.stop_answering()
    cluster.add("c"), cluster.add("d")
    cluster.die("a")
    cluster.await_evacuation(server)
    wait_until(lambda: cluster.fences() == {"a": 1, "stock": 1}, "both fences")


def test_a_disabled_host_is_recovered_only_if_it_dies_with_running_servers(
    open_cluster,
):
    cluster = open_cluster(4, SOON_DOWN)
    cluster.add("stock", stock=True)
    dying, stopped, on_stock = (
        cluster.boot(3, host=name) for name in ("a", "b", "stock")
    )
    cluster.watch()
    for name in ("a", "b", "c", "stock"):
        cluster.set_service(name, status="disabled", disabled_reason="DIMM A1")
    shut_down(cluster, "b")
    (cluster.machines["b"].bmc.path / "on").unlink()
    shut_down(cluster, "stock")
    cluster.die("c", "a")
    assert cluster.await_evacuation(dying) == "d"
    for name in ("b", "stock"):
        cluster.await_event(Kind.UNFENCED, reason="host_disabled", host=name)
    cluster.await_silence("c")
    assert set(cluster.marks().records) == {"a"}
    assert not (cluster.evacuations(stopped) or cluster.evacuations(on_stock))

    cluster.order("stock")
    wait_until(lambda: cluster.fences() == {"a": 1, "stock": 1}, "the ordered fence")
    assert (
        cluster.service("a")["status"]
        == cluster.service("stock")["status"]
        == "disabled"
    )


@pytest.mark.parametrize("slow", [False, True], ids=["checked", "one check fails"])
def test_disabled_hosts_that_die_together_count_as_fleet_wide_trouble(
    open_cluster, monkeypatch, slow
):
    cluster = open_cluster(4, fencing(max_silent=1, silence=6))
    shutdown = Nodes.shutdown

    def time_out_for_b(nodes, host):
        if slow and host == "b":
            raise Unreachable("the compute API does not answer")
        return shutdown(nodes, host)

    monkeypatch.setattr(Nodes, "shutdown", time_out_for_b)
    servers = [cluster.boot(3, host=name) for name in "ab"]
    cluster.watch()
    for name in "ab":
        cluster.set_service(name, status="disabled")
    cluster.die("a", "b")
    cluster.await_event(
        Kind.FENCING_STOPPED, "max_silent (1)", reason="too_many_silent"
    )
    cluster.await_heartbeat_polls()
    cluster.assert_untouched(*servers)


def test_a_host_that_refuses_connections_is_fenced_only_on_an_order(open_cluster):
    cluster = open_cluster(options=SOON_DOWN)
    server = cluster.boot(3, host="a")
    script = (
        'cat "$0/guests" || { [ -e "$0/on" ] && echo Connection refused >&2; false; }'
    )
    probe = shlex.join(["sh", "-c", script, f"{cluster.directory}/bmcs/{{host}}"])
    cluster.watch(fencing(probe_command=probe))
    cluster.die("a", cut=True)
    cluster.await_silence("a")
    cluster.assert_untouched(server)
    cluster.await_event(Kind.UNFENCED, reason="kernel_runs", host="a")

    cluster.order("a", "--confirm-off")
    wait_until(lambda: not cluster.marks().orders, "the order to be refused")
    cluster.assert_untouched(server)
    cluster.order("a")
    cluster.await_evacuation(server)
    assert cluster.fences() == {"a": 1}


class FakeSshServer:
    """Greets each connection as an SSH server does, until it hangs."""

    def __init__(self, address, port):
        self.listener, self.hangs = socket.create_server((address, port)), False
        self.port, self._accepted = self.listener.getsockname()[1], []
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError, EOFError):
            while True:
                self._accepted.append(self.listener.accept()[0])
                if not self.hangs:
                    self._accepted[-1].sendall(b"SSH-2.0-test\r\n")

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        for each in (self.listener, *self._accepted):
            each.close()


@pytest.fixture
def ssh_servers():
    first = FakeSshServer("127.0.0.2", 0)
    found = {"127.0.0.2": first, "127.0.0.3": FakeSshServer("127.0.0.3", first.port)}
    yield found
    for each in found.values():
        each.close()


# The probe of ports needs an argument that eventlet's sockets lack.
@releases.THREADS
def test_a_host_is_fenced_although_no_libvirt_lets_the_probe_in(
    open_cluster, ssh_servers
):
    cluster, (first, second) = open_cluster(0), ssh_servers
    cluster.add(first), cluster.add(second)
    server = cluster.boot(3, host=first)
    ports = [ssh_servers[first].port]
    cluster.watch(
        fencing(probe_command="false {host}", probe_ports=ports, probe_timeout=2)
    )
    cluster.die(first, cut=True)
    cluster.await_event(Kind.UNFENCED, reason="host_answers", host=first)
    cluster.assert_untouched(server)

    ssh_servers[first].hangs = True
    assert cluster.await_evacuation(server, source=first) == second


@releases.TRAITS
def test_a_reboot_is_told_from_a_death_while_another_cell_is_lost(
    open_cluster, monkeypatch
):
    cluster = open_cluster(4)
    rebooting, dying = (cluster.boot(3, host=name) for name in "ab")

    def fail(*args, **more):
        raise ConnectionError("an earlier cell's database does not answer")

    for call in ("compute_node_get", "compute_node_get_all"):
        monkeypatch.setattr(api.HostAPI, call, fail)
    cluster.watch()
    shut_down(cluster, "a")
    cluster.die("b")
    cluster.await_evacuation(dying, source="b")
    cluster.await_event(Kind.WAITING, reason="stopped_cleanly", host="a")
    assert (cluster.fences(), cluster.evacuations(rebooting)) == ({"b": 1}, 0)
