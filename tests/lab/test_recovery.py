"""Hosts die, and real fence agents and hypervisors have the word."""

import dataclasses
import json
import subprocess
import sys

import pytest

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.conf.auth import Access
from nova_uniserver.exception import Unreachable
from nova_uniserver.recovery.detection.databases import Databases
from tools.benchmarks.recovery import await_trust
from tools.labcloud import configs
from tools.labcloud.client import HOST
from tools.labcloud.control import RECOVERY
from tools.labcloud.host import SERVICE
from tools.labcloud.plan import BIN, CONTROL_ADDRESS
from tools.labcloud.waiting import until

PROBE = """
import sys
from nova_uniserver import conf
from nova_uniserver.policy.recovery import probes
from nova_uniserver.recovery.detection import probe
replies = probe.replies(sys.argv[1:], conf.fencing.settings(conf.load([])))
sign = probes.sign_of_life(replies[0], replies[1:])
print(sign and sign.name)
"""


def log(site):
    return "".join(site.control.log(each).read_text() for each in RECOVERY)


def await_recovery(site, server, host, before):
    """It has booted once more from the disk that it had, and the host has rejoined."""
    until(lambda: site.server(server)[HOST] != host.name, "its evacuation")
    assert not host.on
    assert site.await_idle(server)["status"] == "ACTIVE"
    until(
        lambda: before.boots + 1 in {e.boots for e in site.console(server)}, "a count"
    )
    until(lambda: not site.consumers(host.name), "its old allocation to go")

    host.boot()
    host.start_service()
    assert not site.admin.service(host.name)["forced_down"]
    assert site.state(host.name) == "Unreliable"
    assert site.running_on(server) == [site.server(server)[HOST]]
    # A first try fails while the storage still honours the dead host's lock.
    *failed, last = (each["status"] for each in site.migrations(server))
    assert (set(failed) - {"failed"}, last) == (set(), "completed")
    assert host.bmc.password not in log(site)


def test_the_standby_fences_a_host_that_is_cut_off(site):
    (server,) = site.boot(3, host="host1")
    before, host = site.console(server)[-1], site.use("host1")
    active = until(site.control.active_recovery, "an active recovery service")
    # Or the other two would tie.
    site.boot(0, host="host2")
    plan = [BIN / "nova-uniserver", "host", "plan", "host1", "-f", "json"]
    (planned,) = json.loads(subprocess.check_output(plan, env=site.plan.environment()))
    host.cut()
    site.control.stop(active, cleanly=False)
    site.control.start(active)
    await_recovery(site, server, host, before)
    assert site.server(server)[HOST] == planned["destination"]


def test_a_host_is_fenced_once_it_hangs_and_not_while_it_answers(site):
    (server,) = site.boot(3, host="host2")
    before, host = site.console(server)[-1], site.use("host2")
    alert = "not fence host host2, because its hypervisor still answers"
    alerts = log(site).count(alert)
    host.stop(SERVICE, cleanly=False)
    until(lambda: log(site).count(alert) > alerts, "the alert")
    assert site.running_on(server) == ["host2"]

    host.freeze()
    connect = ["bash", "-c", f": </dev/tcp/{host.address}/16509"]
    assert site.control.output(connect) is not None
    await_recovery(site, server, host, before)


def test_a_guest_boots_once_although_its_new_hosts_service_is_killed(site):
    (server,) = site.boot(3, host="host1")
    before, host = site.console(server)[-1], site.use("host1")
    others = [site.use(name) for name in ("host2", "host3")]
    await_trust(site.admin, site.plan.hosts, 1)
    host.kill()
    # libvirt lists the guest as it begins the start, and finishes that without Nova.
    destination = until(
        lambda: next((each for each in others if server in each.guests()), None),
        "its guest",
        pause=0,
    )
    destination.stop(SERVICE, cleanly=False)
    destination.start_service()
    await_recovery(site, server, host, before)
    assert site.console(server)[-1].boots == before.boots + 1


def test_a_host_whose_services_are_killed_is_not_fenced_and_needs_no_open_libvirt(site):
    def sign_of_life(*witnesses):
        command = [sys.executable, "-c", PROBE, "host2", *witnesses]
        return site.control.output(command).strip()

    def alerts():
        return log(site).count("not fence host host2, because it refuses connections")

    host, before = site.use("host2", reboot=True), alerts()
    for service in (SERVICE, "libvirtd", "virtlogd"):
        host.stop(service, cleanly=False)
    until(lambda: alerts() > before or not host.on, "the alert")
    assert host.on

    # As in devstack, only SSH answers.
    key = host.home / "ssh-key"
    key.unlink(missing_ok=True)
    host.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
    host.run(["mkdir", "-p", "/run/sshd"])
    listen = f"-oListenAddress={host.address}"
    host.spawn("sshd", ["/usr/sbin/sshd", "-De", "-f/dev/null", f"-h{key}", listen])
    until(lambda: sign_of_life("host1") == "PROGRAM", "SSH to answer")
    host.stop("sshd", cleanly=False)
    assert sign_of_life("host1") == "KERNEL"

    # As in kolla, libvirt demands a login.
    host.start_libvirt(auth="sasl")
    assert sign_of_life("host1") == "PROGRAM"
    assert host.on


def test_a_host_that_loses_its_power_is_fenced_on_that_evidence(site):
    (server,) = site.boot(3, host="host2")
    before, host = site.console(server)[-1], site.use("host2")
    site.await_settled()
    host.kill()
    await_recovery(site, server, host, before)
    assert "[reads_off]" in site.recovery_told("silent")[0]


def test_a_host_that_answers_on_the_storage_network_is_not_fenced_until_it_hangs(site):
    site.restart_recovery({"uniserver_fencing": {"second_address": "{host}-storage"}})
    (server,) = site.boot(3, host="host1")
    before, host = site.console(server)[-1], site.use("host1")
    host.cut_management()
    until(lambda: site.recovery_told("unfenced") or not host.on, "the alert")
    assert site.running_on(server) == ["host1"]
    assert "[second_address_answers]" in site.recovery_told("unfenced")[0]

    host.hang()
    await_recovery(site, server, host, before)


def test_a_host_whose_crash_kernel_calls_is_evacuated_and_keeps_its_power(site):
    devices = site.control.home / "kdump-devices.ini"
    first = "[* dump]\nagent = fence_kdump\n[host3 dump]\n"
    devices.write_text(first + configs.DEVICES.read_text())
    site.restart_recovery({"uniserver_fencing": {"devices_file": devices}})
    (server,) = site.boot(3, host="host3")
    host = site.use("host3", reboot=True)
    cuts = host.bmc.cuts()
    site.await_settled()

    for service in (SERVICE, "libvirtd", "virtlogd"):
        host.stop(service, cleanly=False)
    host.kill_guest(server)
    host.spawn("kdump", ["/usr/libexec/fence-agents/fence_kdump_send", CONTROL_ADDRESS])

    until(lambda: site.server(server)[HOST] != host.name, "its evacuation")
    assert site.await_idle(server)["status"] == "ACTIVE"
    assert "[crashed]" in site.recovery_told("silent")[0]
    assert host.bmc.cuts() == cuts


def test_the_databases_give_the_heartbeats_as_the_api_does(site):
    socket = f"/proc/{site.control.pid}/root/run/mariadb.sock"
    urls = [f"mysql+pymysql://root@/cell{n}?unix_socket={socket}" for n in (0, 1)]
    api = ComputeApi(Access(site.admin.session))
    databases = Databases(urls, api)

    def agree():
        listed = {dataclasses.replace(s, up=True, zone=None) for s in api.services()}
        return set(databases.services()) == listed

    until(agree, "two readings without a heartbeat between them", timeout=60)
    databases.compare()
    with pytest.raises(Unreachable, match=r"lacks the database of .*host1"):
        Databases(urls[:1], api).compare()
    with pytest.raises(Unreachable, match=r"the database celX1: .*Unknown database"):
        Databases([urls[1].replace("cell1", "celX1")], api).services()
