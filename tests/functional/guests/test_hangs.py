"""An owner asks for a watch, and the guest hangs."""

import threading

import pytest
from nova import objects
from nova.compute import power_state

from nova_uniserver.compute.guests import hangs
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind

WATCH = {"uniserver:watch": "output", "uniserver:watch_timeout": "1"}


def await_resets(host, server, count=1):
    wait_until(lambda: host.machine.resets[server] == count, "a reset")


def set_metadata(host, server, metadata):
    host.site.admin.call("PUT", f"/servers/{server}/metadata", {"metadata": metadata})


def unset(host, server, key):
    """Unlike a write, this leaves the server's time of update as it is."""
    host.site.admin.call("DELETE", f"/servers/{server}/metadata/{key}")


def await_settled(host):
    watch = host.machine.manager.hangs
    wait_until(lambda: host.audit() or not watch._changed(), "the servers to be read")


@pytest.mark.core
def test_only_a_watched_guest_that_hangs_is_reset_and_at_most_three_times(host):
    server, sound, unwatched = (host.boot(metadata=m) for m in (WATCH, WATCH, {}))
    host.machine.hung.add(unwatched)
    for count in (1, 2, 3):
        host.machine.hung.add(server)
        await_resets(host, server, count)
    host.machine.hung.add(server)

    host.site.await_event(Kind.GUEST_DOWN, server=server, reason="restart_limit")
    assert host.machine.resets == {server: 3}
    assert host.entries(server) == ["restart_hang_output"] * 3
    assert host.machine.probes.keys() == {server, sound}


def test_a_watch_is_learnt_from_the_audit_and_by_a_new_service(host):
    server = host.boot()
    set_metadata(host, server, WATCH)
    host.audit()
    host.machine.hung.add(server)
    await_resets(host, server)

    host.site.restart("a", cleanly=False)
    host.machine.hung.add(server)
    await_resets(host, server, 2)


def test_metadata_is_read_only_after_a_server_has_changed(host, monkeypatch):
    server = host.boot()
    await_settled(host)
    reads, read = [], objects.InstanceList.get_by_filters

    def counted(*args, **more):
        reads.append(threading.current_thread().name)
        return read(*args, **more)

    monkeypatch.setattr(objects.InstanceList, "get_by_filters", counted)
    host.audit()
    host.await_looks()
    assert "uniserver-metadata" not in reads

    set_metadata(host, server, WATCH)
    host.audit()
    host.await_probes(server, 1)
    assert reads.count("uniserver-metadata") == 1


def test_a_watch_that_is_withdrawn_ends_before_the_next_audit(host):
    server, other = host.boot(metadata=WATCH), host.boot(metadata=WATCH)
    unset(host, server, "uniserver:watch")
    host.machine.hung.add(server)
    host.await_probes(other)
    assert not host.machine.resets


@pytest.mark.parametrize("excuse", ["task", "pause"])
def test_a_guest_may_be_silent_during_a_task_or_a_pause(host, excuse):
    server = host.boot(metadata=WATCH)
    guest = host.machine.guests[server]
    if excuse == "task":
        host.set_task(server, "image_uploading")
    else:
        guest.state = power_state.PAUSED
    host.machine.hung.add(server)
    host.await_probes(server)
    assert not host.machine.resets

    host.set_task(server, None)
    guest.state = power_state.RUNNING
    await_resets(host, server)


def test_a_guest_may_be_silent_while_it_boots(open_host):
    host = open_host({"uniserver_guests": {"boot_time": 600}})
    server = host.boot(metadata=WATCH)
    host.machine.hung.add(server)
    host.await_probes(server)
    assert not host.machine.resets


def test_many_hung_guests_raise_an_alert_and_no_reset(host):
    *recovering, last = servers = [host.boot(metadata=WATCH) for _ in range(3)]
    host.machine.hung.update(servers)
    host.site.await_event(Kind.GUEST_DOWN, reason="many_hung")
    host.await_probes(last)
    assert not host.machine.resets

    host.machine.hung.difference_update(recovering)
    await_resets(host, last)
    assert len(host.site.events_of(Kind.GUEST_DOWN)) == 1


def test_a_probe_that_hangs_is_reported_and_delays_no_other(host, monkeypatch):
    monkeypatch.setattr(hangs, "PROBE_TIMEOUT", 1)
    stalled, hung = host.boot(metadata=WATCH), host.boot(metadata=WATCH)
    host.machine.stalls[stalled] = stall = threading.Event()
    try:
        host.machine.hung.add(hung)
        await_resets(host, hung)
        host.site.await_event(Kind.FAULT, server=stalled, reason="guest_probe")
    finally:
        stall.set()
    assert host.machine.resets == {hung: 1}


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        ({"uniserver:watch": "yes"}, "bad_watch"),
        ({"uniserver:watch_timeout": "1h"}, "bad_watch_timeout"),
        ({"uniserver:watch": "agent"}, "no_agent_channel"),
    ],
)
def test_a_bad_value_is_reported_to_the_owner_once(host, bad, code):
    site, server = host.site, host.boot(metadata=WATCH | bad)
    site.await_event(Kind.REFUSED, server=server, reason=code)
    site.restart("a")
    wait_until(lambda: len(site.events_of(Kind.REFUSED)) == 2, "the new service")

    assert host.entries(server) == [code]
    assert not host.machine.probes


def test_a_dry_run_only_reports_a_hang(open_host):
    host = open_host({"uniserver": {"dry_run": True}})
    server = host.boot(metadata=WATCH)
    host.machine.hung.add(server)
    host.site.await_event(Kind.DRY_RUN, server=server, reason="output_stopped")
    assert not host.machine.resets
    assert host.entries(server) == []


def test_no_guest_is_reset_until_the_hosts_storage_answers(host, monkeypatch):
    server, answers = host.boot(metadata=WATCH), threading.Event()
    storage = host.machine.manager.storage
    monkeypatch.setattr(storage, "answered_since", lambda *_: answers.is_set())
    host.machine.hung.add(server)
    host.await_probes(server)
    assert not host.machine.resets

    answers.set()
    await_resets(host, server)


def test_watches_that_were_ended_do_not_count_as_many_hung(host):
    *ended, hung = servers = [host.boot(metadata=WATCH) for _ in range(3)]
    await_settled(host)
    for server in ended:
        unset(host, server, "uniserver:watch")
    host.machine.hung.update(servers)
    await_resets(host, hung)
    assert host.machine.resets == {hung: 1}


def test_a_watch_begins_once_its_bad_timeout_is_deleted(host, monkeypatch):
    monkeypatch.setattr(hangs, "_ROUNDING", -1)
    server = host.boot(metadata=WATCH | {"uniserver:watch_timeout": "1h"})
    host.audit()
    host.site.await_event(Kind.REFUSED, server=server)
    unset(host, server, "uniserver:watch_timeout")
    wait_until(lambda: host.audit() or host.machine.probes[server], "a probe")


def test_a_reset_that_fails_is_retried_and_listed_once(host, monkeypatch):
    server, failures = host.boot(metadata=WATCH), [OSError()] * 3
    reset = host.machine.reset

    def unsteady(server):
        if failures:
            raise failures.pop()
        reset(server)

    monkeypatch.setattr(host.machine, "reset", unsteady)
    host.machine.hung.add(server)
    await_resets(host, server)
    assert host.entries(server) == ["restart_hang_output"]
