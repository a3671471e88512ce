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
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.recovery.ward import SOON_DOWN


def fencing(**options):
    return {"uniserver_fencing": options}


def shut_down(ward, name):
    """Its services stop in order, and its power stays on."""
    machine = ward.machines[name]
    ward.stop(machine)
    machine.panel.stop_answering()
    machine.lose_guests()


def test_a_clean_reboot_is_not_cut_short_though_libvirt_stops_first(ward):
    server = ward.boot(1, host="a")
    ward.watch()
    driver = ward.machines["a"].manager.driver
    with mock.patch.object(driver, "get_available_nodes", side_effect=ConnectionError):
        shut_down(ward, "a")
    ward.await_silence("a")
    ward.await_looks()
    ward.assert_untouched(server)

    # The announcement does not outlast the next start.
    ward.power_on("a").join()
    wait_until(lambda: ward.recovery.heartbeat_monitor.beating("a"), "its heartbeat")
    assert "STOPPED" not in ward.admin.marks("a")
    ward.die("a")
    ward.await_rescue(server)


def test_a_clean_shutdown_is_recovered_once_the_power_reads_off(ward):
    server = ward.boot(3, host="a")
    ward.rack("r1", "a")
    ward.watch()
    shut_down(ward, "a")
    ward.await_event(Kind.WAITING, reason="stopped_cleanly", host="a")
    (ward.machines["a"].panel.path / "on").unlink()
    ward.await_rescue(server)
    assert not (ward.marks().racks["a"].quarantine or ward.marks().tallies)


def test_a_reboot_that_outlasts_its_grace_is_fenced(ward):
    server = ward.boot(3, host="a")
    heartbeat_monitor = ward.watch(fencing(shutdown_grace=8)).heartbeat_monitor
    shut_down(ward, "a")
    wait_until(ward.fences, "the fence")
    assert wait_until(lambda: heartbeat_monitor.sight, "a poll").hosts["a"].quiet >= 8
    ward.await_rescue(server)


def test_a_host_whose_libvirt_died_first_is_recovered(open_ward):
    ward = open_ward(2)
    ward.add("stock", stock=True)
    server = ward.boot(3, host="a")
    ward.watch()
    ward.silence("a", "stock")
    for name in ("a", "stock"):
        # As Nova's libvirt driver does it.
        service = objects.Service.get_by_compute_host(context.get_admin_context(), name)
        service.disabled = True
        service.disabled_reason = "AUTO: Connection to libvirt lost: 1"
        service.save()
    ward.machines["stock"].panel.stop_answering()
    ward.add("c"), ward.add("d")
    ward.die("a")
    ward.await_rescue(server)
    wait_until(lambda: ward.fences() == {"a": 1, "stock": 1}, "both fences")


def test_a_disabled_host_is_recovered_only_if_it_dies_with_running_servers(open_ward):
    ward = open_ward(4, SOON_DOWN)
    ward.add("stock", stock=True)
    dying, stopped, on_stock = (ward.boot(3, host=name) for name in ("a", "b", "stock"))
    ward.watch()
    for name in ("a", "b", "c", "stock"):
        ward.set_service(name, status="disabled", disabled_reason="DIMM A1")
    shut_down(ward, "b")
    (ward.machines["b"].panel.path / "on").unlink()
    shut_down(ward, "stock")
    ward.die("c", "a")
    assert ward.await_rescue(dying) == "d"
    for name in ("b", "stock"):
        ward.await_event(Kind.UNFENCED, reason="host_disabled", host=name)
    ward.await_silence("c")
    assert set(ward.marks().records) == {"a"}
    assert not (ward.evacuations(stopped) or ward.evacuations(on_stock))

    ward.order("stock")
    wait_until(lambda: ward.fences() == {"a": 1, "stock": 1}, "the ordered fence")
    assert ward.service("a")["status"] == ward.service("stock")["status"] == "disabled"


def test_disabled_hosts_that_die_together_count_as_fleet_wide_trouble(open_ward):
    ward = open_ward(4, fencing(max_silent=1, silence=6))
    servers = [ward.boot(3, host=name) for name in "ab"]
    ward.watch()
    for name in "ab":
        ward.set_service(name, status="disabled")
    ward.die("a", "b")
    ward.await_event(Kind.FENCING_STOPPED, "max_silent (1)", reason="too_many_silent")
    ward.await_looks()
    ward.assert_untouched(*servers)


def test_a_host_that_refuses_connections_is_fenced_only_on_an_order(open_ward):
    ward = open_ward(options=SOON_DOWN)
    server = ward.boot(3, host="a")
    script = (
        'cat "$0/guests" || { [ -e "$0/on" ] && echo Connection refused >&2; false; }'
    )
    probe = shlex.join(["sh", "-c", script, f"{ward.directory}/panels/{{host}}"])
    ward.watch(fencing(probe_command=probe))
    ward.die("a", cut=True)
    ward.await_silence("a")
    ward.assert_untouched(server)
    ward.await_event(Kind.UNFENCED, reason="kernel_runs", host="a")

    ward.order("a", "--confirm-off")
    wait_until(lambda: not ward.marks().orders, "the order to be refused")
    ward.assert_untouched(server)
    ward.order("a")
    ward.await_rescue(server)
    assert ward.fences() == {"a": 1}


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


def test_a_host_is_fenced_although_no_libvirt_lets_the_probe_in(open_ward, ssh_servers):
    ward, (first, second) = open_ward(0), ssh_servers
    ward.add(first), ward.add(second)
    server = ward.boot(3, host=first)
    ports = [ssh_servers[first].port]
    ward.watch(
        fencing(probe_command="false {host}", probe_ports=ports, probe_timeout=2)
    )
    ward.die(first, cut=True)
    ward.await_event(Kind.UNFENCED, reason="host_answers", host=first)
    ward.assert_untouched(server)

    ssh_servers[first].hangs = True
    assert ward.await_rescue(server, source=first) == second


@releases.TRAITS
def test_a_reboot_is_told_from_a_death_while_another_cell_is_lost(
    open_ward, monkeypatch
):
    ward = open_ward(4)
    rebooting, dying = (ward.boot(3, host=name) for name in "ab")

    def fail(*args, **more):
        raise ConnectionError("an earlier cell's database does not answer")

    for call in ("compute_node_get", "compute_node_get_all"):
        monkeypatch.setattr(api.HostAPI, call, fail)
    ward.watch()
    shut_down(ward, "a")
    ward.die("b")
    ward.await_rescue(dying, source="b")
    ward.await_event(Kind.WAITING, reason="stopped_cleanly", host="a")
    assert (ward.fences(), ward.evacuations(rebooting)) == ({"b": 1}, 0)
