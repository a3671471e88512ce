"""A cloud with unfinished work goes from the released commit to the checkout.

The order is the manual's: the controllers, then the hosts one by one, and last the
hosts' credential is deleted.
"""

import dataclasses
import json
import re
import subprocess

import pytest

from tests.lab.site import Site
from tools.labcloud import lab, release
from tools.labcloud.client import HOST
from tools.labcloud.control import RECOVERY
from tools.labcloud.host import SERVICE
from tools.labcloud.plan import BIN, RELEASE, Plan
from tools.labcloud.waiting import until

RELEASED = "b1ca535"
#: The hosts, by their parts.
FAILING, DEAD, FULL, ROOMY = HOSTS = ("host1", "host2", "host3", "host4")
#: The released hosts have it, and the upgrade moves it to the recovery service.
DRAIN = {"uniserver_drain": {"retry_interval": 5}}


@pytest.fixture
def site():
    plan = dataclasses.replace(Plan.new(len(HOSTS)), release=RELEASED)
    with lab.running(plan, by_host=dict.fromkeys(HOSTS, DRAIN)):
        yield Site(plan)


def command(site, *words, old=False):
    """Run nova-uniserver as the admin, and return what it prints."""
    env = site.plan.environment() | ({"PYTHONPATH": str(RELEASE)} if old else {})
    return subprocess.check_output([BIN / "nova-uniserver", *words], env=env)


def table(site, *words, key, columns, old):
    rows = json.loads(command(site, *words, "-f", "json", old=old))
    return {row[key]: [row[column] for column in columns] for row in rows}


def records(site, *, old=False):
    """What a release reads from the marks and from the hosts' published states."""
    columns = ("service", "state", "since", "reason", "margins", "paused", "servers")
    return (
        table(site, "host", "list", key="host", columns=columns, old=old),
        table(site, "server", "list", key="server", columns=("priority",), old=old),
    )


def marks(site):
    found = site.compute("GET", "/os-aggregates")["aggregates"]
    return next(each["metadata"] for each in found if each["name"] == "uniserver")


def snapshots(site, server):
    images = site.admin.call("image", "GET", "/v2/images?visibility=all")["images"]
    return [each for each in images if each.get("instance_uuid") == server]


def faults(site):
    logs = [site.control.log(each) for each in (*RECOVERY, "scheduler")]
    logs += [host.log(SERVICE) for host in site.hosts.values()]
    return re.findall("ALERT fault: .*", "".join(log.read_text() for log in logs))


def runs_the_release(node, service):
    environment = f"/proc/{node.service_pid(service)}/environ"
    return str(RELEASE) in node.output(["cat", environment])


def leave_unfinished_work(site):
    """Return a server that must leave, a victim, and two servers of a dead host."""
    (leaving,) = site.boot(3, host=FAILING)
    stuck, evacuated = site.boot(2, 3, host=DEAD)
    (victim,) = site.boot(0, host=FULL)
    (placeholder,) = site.boot(3, host=ROOMY)
    for name in HOSTS:
        site.fill(name)

    site.boot(3)
    assert site.await_idle(victim)["status"] == "SHELVED_OFFLOADED"
    assert "uniserver_evict" in site.admin.actions(victim)
    assert snapshots(site, victim)

    command(site, "pause", FAILING, "--for", "2h", old=True)
    site.hosts[FAILING].inject()
    site.await_state(FAILING, "Unreliable")

    # The room of one server comes free once the dead host's servers wait for it.
    site.hosts[DEAD].kill()
    until(lambda: site.server(stuck)["status"] == "ERROR", "a try", timeout=420)
    site.compute("DELETE", f"/servers/{placeholder}")
    until(lambda: site.server(evacuated)[HOST] == ROOMY, "an evacuation", timeout=420)
    assert site.await_idle(evacuated)["status"] == "ACTIVE"
    assert site.await_idle(stuck)[HOST] == DEAD
    return leaving, victim, stuck, evacuated


def upgrade(node, service, start):
    assert runs_the_release(node, service)
    node.stop(service)
    node.install(service, None)
    start()
    assert not runs_the_release(node, service)


def upgrade_controllers(site, after_each=lambda: None):
    site.control.configure_recovery(DRAIN)
    for service in release.CONTROL_SERVICES:
        upgrade(site.control, service, lambda name=service: site.control.start(name))
        after_each()


def upgrade_host(site, name):
    """The host loses its [uniserver_auth] and its [uniserver_drain]."""
    host = site.hosts[name]
    host.configure({})
    upgrade(host, SERVICE, host.start_service)


@pytest.mark.timeout(1800)
def test_every_record_is_read_whole_and_the_work_finishes(site):
    leaving, victim, stuck, evacuated = leave_unfinished_work(site)
    before, pause = site.console(leaving)[-1], marks(site)[f"uniserver:pause:{FAILING}"]
    stored = records(site, old=True)
    assert set(stored[1]) == {leaving, victim, stuck}

    def check_records():
        assert records(site) == stored

    check_records()
    assert not faults(site)
    upgrade_controllers(site, check_records)
    # The lab has one API and one scheduler, without which no aggregate can be written.
    outage = faults(site)
    expected = "the compute API or Keystone|MessageDeliveryFailure"
    assert not [each for each in outage if not re.search(expected, each)]
    for name in (FAILING, FULL, ROOMY):
        upgrade_host(site, name)
        check_records()
    assert marks(site)[f"uniserver:pause:{FAILING}"] == pause

    command(site, "host", "recover", DEAD, "--confirm-off")
    site.free(ROOMY)
    for server in (stuck, victim):
        until(lambda s=server: site.server(s)[HOST] == ROOMY, "its move", timeout=420)
    for server in (stuck, victim, evacuated):
        assert site.await_idle(server)["status"] == "ACTIVE"
        until(lambda s=server: site.console(s)[-1:], "a count")
        until(lambda s=server: site.console(s)[-1].boots == 2, "its second boot")
        assert site.running_on(server) == [ROOMY]

    assert site.running_on(leaving) == [FAILING]
    command(site, "resume", FAILING)
    assert site.await_rescue(leaving, FAILING, before) == ROOMY

    dead = site.hosts[DEAD]
    dead.install(SERVICE, None)
    dead.configure({})
    dead.boot()
    dead.start_service()
    release.delete_host_login(site.plan)
    until(lambda: not site.admin.service(DEAD)["forced_down"], "its release")
    site.await_state(DEAD, "Unreliable")
    assert not dead.guests()

    until(lambda: not snapshots(site, victim), "the victim's snapshot to go")
    assert faults(site) == outage


@pytest.mark.timeout(1800)
def test_old_and_new_hosts_are_drained_side_by_side_and_no_server_twice(site):
    old, new, old_destination, new_destination = HOSTS
    servers = {name: site.boot(3, 2, host=name) for name in (old, new)}
    before = {s: site.console(s)[-1] for s in (*servers[old], *servers[new])}
    upgrade_controllers(site)
    for name in (new, new_destination):
        upgrade_host(site, name)

    # Both are Unreliable before either drains, so neither takes the other's servers.
    for name in servers:
        command(site, "pause", name, "--for", "2h")
        site.hosts[name].inject()
        site.await_state(name, "Unreliable")
    for name in servers:
        command(site, "resume", name)
    for name in servers:
        for server in servers[name]:
            site.await_rescue(server, name, before[server])

    def named(sentences):
        return {each for each in before if each in "".join(sentences)}

    assert named(site.told(old, "migrating")) == set(servers[old])
    assert named(site.recovery_told("migrating")) == set(servers[new])
    assert not site.told(new, "migrating")

    for name in (old, old_destination):
        upgrade_host(site, name)
    release.delete_host_login(site.plan)
    site.hosts[old].repair()
    site.await_state(old, "Reliable")
    (last,) = site.boot(3, host=old)
    before[last] = site.console(last)[-1]
    site.hosts[old].inject()
    site.await_rescue(last, old, before[last])

    assert named(site.recovery_told("migrating")) == {*servers[new], last}
    for server in before:
        assert len(site.migrations(server)) == 1
        assert site.admin.actions(server).count("live-migration") == 1
