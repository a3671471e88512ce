"""Governed margins. A host's voltage here is a word in a file."""

import pytest

from nova_uniserver.cloud import host_commands
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.host_commands import Command, Verb
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import BadInput
from nova_uniserver.reporting.events import Kind
from tests.functional.releases import CLAIMS

pytestmark = CLAIMS
LOW, HIGH = 0, 3


def governed(site, host, **options):
    knob = site.directory / f"{host}.margins"
    if not knob.exists():
        knob.write_text("nominal")
    margins = {
        f"{each}_command": f"sh -c 'echo {each} >{knob}'"
        for each in ("nominal", "extended")
    }
    margins |= {"driver": "command", "mode": "governed", "read_command": f"cat {knob}"}
    return {"uniserver_margins": margins | options}


def extended(site):
    stats = {name: site.stats(name) for name in site.machines}
    return {n for n, each in stats.items() if each["uniserver_margins"] == "extended"}


def await_extended(site, *hosts):
    wait_until(lambda: extended(site) == set(hosts), f"only {hosts} to be extended")


def send(site, host, verb, argument=0):
    api = ComputeApi(site.admin.access)
    return host_commands.send(api, host, Command(verb, argument))


def test_hosts_follow_the_governor_until_they_know_better(open_site):
    site = open_site(1)
    for host in "bcd":
        site.add(host, governed(site, host, hold_time=0))
    site.boot(LOW, 8, host="a")
    site.boot(LOW, 6, host="b")
    site.boot(LOW, 4, host="c")
    high = site.boot(HIGH, 8, host="d")
    with pytest.raises(BadInput, match="not governed"):
        send(site, "a", Verb.EXTEND_MARGINS, 60)
    with pytest.raises(BadInput, match="high priority"):
        send(site, "d", Verb.EXTEND_MARGINS, 60)

    # a has not opted in, c has the reserve, and d has a high-priority server.
    options = {"uniserver_governor": {"enabled": True, "interval": 1}}
    site.start_drains(options)
    await_extended(site, "b")
    site.delete(high)
    await_extended(site, "b", "c")
    high = site.boot(HIGH, 1, host="c")
    await_extended(site, "b", "d")
    site.await_event(Kind.MARGINS, host="c", reason="high_priority")

    site.recovery.stop()
    site.restart("b", governed(site, "b", hold_time=0), cleanly=False, reboot=True)
    # Nobody renews this lease.
    send(site, "d", Verb.EXTEND_MARGINS, 1)
    await_extended(site)
    assert send(site, "b", Verb.RESET)["state"] == "reliable"
    site.restart("b", governed(site, "b", hold_time=0))
    assert send(site, "b", Verb.EXPLAIN)["margin_setbacks"] == 1
    with pytest.raises(BadInput, match="stays at nominal"):
        send(site, "b", Verb.EXTEND_MARGINS, 60)


def test_a_high_priority_request_switches_back_what_it_needs(open_site):
    site = open_site(1, {"uniserver": {"high_priority_hosts": "nominal"}}, vcpus=4)
    for host in "bcd":
        site.add(host, governed(site, host), vcpus=4)
    on_a, on_c = site.boot(LOW, 4, host="a"), site.boot(LOW, 4, host="c")
    site.add("e", {"uniserver_margins": {"mode": "extended"}}, vcpus=4)
    for host in "bcd":
        send(site, host, Verb.EXTEND_MARGINS, 600)
    await_extended(site, *"bcde")

    assert site.refuses(HIGH, 5)
    assert extended(site) == set("bcde")

    # Free room on extended hosts comes before the victim on a. Each server needs one.
    flavor, before = site.admin.flavor(HIGH, 3), {on_a, on_c}
    site.admin.request("pair", flavor, min_count=2)
    pair = {each["id"] for each in site.admin.servers() if "pair" in each["name"]}
    for server in pair:
        site.await_server(server, "ACTIVE")
    assert set(map(site.host, pair)) == set("bd")
    assert (extended(site), site.evicted()) == (set("ce"), set())
    with pytest.raises(BadInput, match="stays at nominal"):
        send(site, "b", Verb.EXTEND_REGARDLESS, 600)

    assert site.host(site.boot(HIGH, 4)) == "a"
    assert extended(site) == set("ce")
    assert site.host(site.boot(HIGH, 4)) == "c"
    assert (extended(site), site.evicted()) == ({"e"}, before)


def test_a_host_that_does_not_switch_back_is_passed_over(open_site):
    rule = {"uniserver": {"high_priority_hosts": "nominal"}}
    site = open_site(0, rule | {"uniserver_governor": {"switch_timeout": 6}})
    site.add("a", governed(site, "a", nominal_command="false"))
    site.add("b", governed(site, "b"))
    site.boot(LOW, 2, host="b")
    for host in "ab":
        send(site, host, Verb.EXTEND_MARGINS, 600)
    await_extended(site, "a", "b")
    assert site.host(site.boot(HIGH)) == "b"
    assert site.events_of(Kind.MARGINS_FAILED, host="a", reason="switch_back")
