"""explain, drill and reset reach the running service."""

import stat

from nova_uniserver.compute.health import state_file
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests import command
from tests.functional.machine import Machine
from tests.unit.sources.sysfs import Sysfs


def on(site, host, *words):
    (folder := site.directory / "nova.conf.d").mkdir(exist_ok=True)
    (folder / "host.conf").write_text(
        f"[DEFAULT]\nhost = {host}\nstate_path = {site.directory}\n"
    )
    return command.run(*words, "--config-dir", folder)


def test_a_failing_dimm_is_named_and_a_reset_forgets_it(open_site):
    site = open_site(0)
    sysfs, knob, machine = (
        Sysfs(site.directory / "sys"),
        site.directory / "knob",
        Machine("a"),
    )
    sysfs.dimm("DIMM_A1", 7000)
    knob.write_text("extended")
    machine.has_error_call = False
    margins = {
        "driver": "command",
        "mode": "extended",
        "read_command": f"cat {knob}",
        **{
            f"{m}_command": f"sh -c 'echo {m} >{knob}'" for m in ("nominal", "extended")
        },
    }
    site.start(machine, {"uniserver_margins": margins})
    assert on(site, "a", "explain").result["memory_case"] == "no errors"
    assert "EXTENDED" in site.admin.marks("a")

    # Real trouble must not pass for a drill.
    on(site, "a", "drill", "unavailable")
    for name in ("dimm0/dimm_ce_count", "ce_count"):
        sysfs.write(f"mc/mc0/{name}", 7100)
    site.await_event(Kind.FAILING_PART, "'DIMM_A1'", host="a")
    wait_until(lambda: site.admin.marks("a") == {"UNRELIABLE"}, "nominal margins")
    shown = on(site, "a", "explain").result
    assert (shown["state"], shown["part"], shown["margins"]) == (
        "unreliable",
        "DIMM_A1",
        "nominal",
    )
    assert (shown["memory_counts"], shown["memory_parts"]) == (
        [0] * 23 + [100],
        {"DIMM_A1": 100},
    )
    assert shown["memory_slope"] > 0
    assert (
        shown["unreliable_threshold"]
        < shown["memory_risk"]
        < shown["unavailable_threshold"]
    )
    assert shown["probation_ends"] > shown["since"]
    assert "Unreliable already" in on(site, "a", "drill", "unreliable").messages[0]

    assert on(site, "a", "reset").result["reason"] == "an operator reset it"
    site.await_state("a", "reliable")
    site.restart("a", {"uniserver_margins": margins})
    site.await_polls("a")
    shown = on(site, "a", "explain").result
    assert (shown["state"], shown["memory_parts"], shown["margins"]) == (
        "reliable",
        {},
        "nominal",
    )

    socket = site.directory / "uniserver/a.socket"
    assert stat.S_IMODE(socket.stat().st_mode) == 0o600
    site.stop(machine)
    assert "does not listen" in on(site, "a", "reset").messages[0]


def test_a_drill_drains_but_deletes_nothing_and_leaves_no_trace(open_site):
    site = open_site(
        3, {"uniserver_drain": {"delete_when_unavailable": True}}, recovery=True
    )
    server = site.boot(0, host="a")
    file = state_file.location(site.directory, "a")
    before, since = file.read_text(), on(site, "a", "explain").result["since"]

    assert on(site, "a", "drill", "Unavailable").result["drill_ends"]
    site.await_state("a", "unavailable")
    site.await_move(server)
    assert on(site, "a", "drill", "end").result["state"] == "reliable"
    site.await_state("a", "reliable")

    on(site, "a", "drill", "unreliable", "--for", "1s")
    wait_until(
        lambda: len(site.events_of(Kind.STATE, reason="drill_ended")) == 2, "its end"
    )
    site.await_state("a", "reliable")
    assert (file.read_text(), on(site, "a", "explain").result["since"]) == (
        before,
        since,
    )
