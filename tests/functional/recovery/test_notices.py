"""Notices before a drain, and after an evacuation or a restart."""

import oslo_messaging
import pytest
from oslo_config import cfg

from nova_uniserver import clock
from nova_uniserver.cloud import times
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting import outlets
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.notices import LONG, OPT_IN, Owner, fail_writes, forged

pytestmark = releases.CLAIMS


@pytest.fixture
def notifications(monkeypatch):
    """Return a function that turns notifications on, and returns their list."""
    sent, stacks = [], []

    def send(notifier, context, event_type, payload):
        if event_type.startswith("uniserver."):
            sent.append(payload["nova_object.data"])

    def turn_on():
        monkeypatch.setattr(oslo_messaging.Notifier, "info", send)
        cfg.CONF.set_override("notifications", True, "uniserver_reporting")
        stacks.append(outlets.connect(cfg.CONF, "recovery", "controller"))
        cfg.CONF.clear_override("notifications", "uniserver_reporting")
        return sent

    yield turn_on
    for each in stacks:
        each.close()


def await_facts(sent, kind, server):
    def found():
        return [e["facts"] for e in sent if (e["kind"], e["server"]) == (kind, server)]

    return wait_until(found, f"a notification {kind}")[0]


@pytest.mark.core
def test_a_drain_waits_until_the_deadline_that_no_tenant_or_successor_moves(
    open_site, notifications
):
    site = open_site(1, {"quota": {"metadata_items": 2}}, recovery=True)
    owner, sent = Owner(site), notifications()
    patient, forger, eraser = (owner.boot(3, seconds=s) for s in (LONG, 10, 10))
    full = owner.boot(3, seconds=LONG, metadata={"one": "1", "two": "2"})
    silent = owner.boot(3)
    site.add("b")
    site.make_unreliable("a")

    told = {
        s: owner.await_notice(s, "live_migration") for s in (patient, forger, eraser)
    }
    assert told[patient]["why"] == "host_failing"
    owner.write(forger, forged(told[forger]))
    owner.erase(eraser)
    for server in (full, silent, forger, eraser):
        site.await_move(server)
    for server in (forger, eraser):
        (move,) = site.migrations(server)
        due = times.seconds(told[server]["not_before"]) - 1
        assert times.seconds(move["created_at"]) >= due
    assert not site.events_of(Kind.NOTICE, server=silent)
    assert await_facts(sent, "migrated", silent) == {
        "project": "owner",
        "priority": "3",
        "destination": "b",
    }
    assert told[patient].items() <= await_facts(sent, "notice", patient).items()

    site.recovery.stop()
    owner.erase(patient)
    site.start_drains()
    assert owner.await_notice(patient, "live_migration") == told[patient]
    assert not site.migrations(patient)
    owner.acknowledge(patient, told[patient])
    site.await_move(patient)
    for server in (patient, forger):
        owner.await_no_notice(server)
    marks = site.recovery._mark_store
    wait_until(lambda: not marks.read().notices, "the marks to go")

    owner.write(silent, forged(told[patient]))
    owner.await_no_notice(silent)


def test_a_fault_in_nova_neither_voids_a_promise_nor_holds_up_another_server(
    open_site, monkeypatch
):
    site = open_site(1, recovery=True)
    owner = Owner(site)
    patient, broken = (owner.boot(3, seconds=s) for s in (LONG, 1))
    failing = {patient, broken}
    fail_writes(monkeypatch, failing.__contains__)
    site.add("b")
    site.make_unreliable("a")
    site.await_move(broken)
    assert not site.migrations(patient)

    failing.clear()
    owner.acknowledge(patient, owner.await_notice(patient, "live_migration"))
    site.await_move(patient)


def test_a_dead_hosts_servers_wait_neither_for_their_notice_nor_for_a_victims(
    open_cluster, notifications
):
    cluster = open_cluster(1, vcpus=4)
    owner = Owner(cluster)
    evacuee = owner.boot(3, 4, seconds=LONG)
    cluster.add("b", vcpus=4)
    victim = owner.boot(0, 4, seconds=LONG)
    cluster.add("c", vcpus=1)
    cluster.watch()
    sent, began = notifications(), clock.now()
    cluster.die("a")

    assert cluster.await_evacuation(evacuee) == "b"
    notice = owner.await_notice(evacuee, "evacuated")
    assert notice["why"] == "host_failed"
    for each in (notice, owner.await_notice(victim, "shelve")):
        assert began - 1 <= times.seconds(each["not_before"]) <= clock.now()
    owned = {"project": "owner", "priority": "3", "destination": "b"}
    assert await_facts(sent, "evacuated", evacuee) == owned
    gone = owned | {"priority": "0", "destination": ""}
    assert await_facts(sent, "evicting", victim) == gone


def test_an_evacuee_that_needs_the_room_ends_another_requests_wait(open_cluster):
    cluster = open_cluster(0)
    cluster.add("a", vcpus=2)
    owner, evacuee = Owner(cluster), cluster.boot(3, 2)
    cluster.add("b", vcpus=4)
    victim = owner.boot(0, 4, seconds=LONG)
    cluster.add("c", vcpus=1)
    cluster.watch()
    newcomer = cluster.admin.request("newcomer", cluster.admin.flavor(3, 2))
    owner.await_notice(victim, "shelve")
    cluster.die("a")

    assert cluster.await_evacuation(evacuee) == "b"
    cluster.await_server(newcomer, "ACTIVE")
    cluster.await_server(victim, "SHELVED_OFFLOADED")


def test_a_waiting_victim_is_evacuated_at_once_if_its_host_dies(open_cluster):
    cluster = open_cluster(1, vcpus=4)
    owner = Owner(cluster)
    victim = owner.boot(0, 2, seconds=LONG)
    cluster.add("b", vcpus=2)
    cluster.add("c", vcpus=1)
    cluster.watch()
    newcomer = cluster.admin.request("newcomer", cluster.admin.flavor(3, 4))
    owner.await_notice(victim, "shelve")
    cluster.die("a")

    assert cluster.await_evacuation(victim) == "b"
    cluster.await_server(newcomer, "ERROR")
    owner.await_notice(victim, "evacuated")
    cluster.await_true_allocations()
    assert not cluster.evicted()


def test_a_server_that_its_host_starts_after_a_boot_is_told(open_cluster):
    cluster = open_cluster(1)
    owner, machine = Owner(cluster), cluster.machines["a"]
    server = owner.boot(3, metadata=OPT_IN)
    cluster.die("a")
    machine.boot()
    cluster.start(machine)
    cluster.start_drains()
    assert owner.await_notice(server, "restarted")["why"] == "host_rebooted"


def test_a_drain_whose_victim_waits_does_not_hold_up_an_evacuee(
    open_cluster, monkeypatch
):
    for module in ("moves", "drain"):
        monkeypatch.setattr(
            f"nova_uniserver.policy.recovery.{module}.PLACING_TIME", LONG
        )
    cluster = open_cluster(1, vcpus=2)
    owner, evacuee = Owner(cluster), cluster.boot(2, 2)
    cluster.add("b", vcpus=4)
    drained = cluster.boot(3, 4)
    cluster.add("c", vcpus=4)
    victim = owner.boot(0, 4, seconds=LONG)
    cluster.add("d", vcpus=2)
    cluster.watch()
    cluster.make_unreliable("b")
    notice = owner.await_notice(victim, "shelve")
    cluster.die("a")

    assert cluster.await_evacuation(evacuee) == "d"
    assert cluster.runs(victim)
    owner.acknowledge(victim, notice)
    assert cluster.await_move(drained, "b") == "c"
