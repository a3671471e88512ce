"""explain, drill and reset reach a named host through the compute API."""

import dataclasses
from unittest import mock

import pytest
from nova import policy as nova_policy
from oslo_policy import policy

from nova_uniserver.cloud import host_commands
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.host_commands import Command, Verb
from nova_uniserver.compat import abilities
from nova_uniserver.compute import remote_commands
from nova_uniserver.exception import BadInput
from tests.functional import releases
from tests.functional.commands import logins
from tests.functional.commands.test_on_host import on
from tests.functional.machine import MachineDriver


@releases.CLAIMS
def test_a_named_host_explains_rehearses_and_forgets(open_cluster):
    cluster = open_cluster(2)
    cluster.add("stock", stock=True)
    cluster.make_unreliable("a")
    status, shown = cluster.command("explain", "a")
    assert (status, shown["host"], shown["state"]) == (0, "a", "unreliable")
    local = on(cluster, "a", "explain").result
    assert shown.keys() == local.keys()
    assert shown["memory_first_uncorrected"] == local["memory_first_uncorrected"]

    assert cluster.command("drill", "a", "unavailable")[0] == 1
    for state in ("unavailable", "unreliable"):
        assert cluster.command("drill", "b", state, "--for", "30d")[1]["drill_ends"]
        cluster.await_state("b", state)
    summary = cluster.machines["b"].manager.agent.summary()
    assert summary.drill_ends - summary.since == pytest.approx(30 * 86400)
    assert cluster.command("drill", "b", "end")[1]["state"] == "reliable"
    assert cluster.stats("a")["uniserver_state"] == "unreliable"
    assert cluster.command("reset", "a")[1]["state"] == "reliable"
    cluster.await_state("a", "reliable")

    with mock.patch.object(MachineDriver, "get_host_uptime", lambda _: "up 1 day"):
        assert "stock Nova" in cluster.command("reset", "stock")[1]
        admin = logins.api("admin")
        path = f"/os-hypervisors/{host_commands._hypervisor(admin, 'a')}/uptime"
        assert admin.call("GET", path)["hypervisor"]["uptime"] == "up 1 day"
    assert "stock Nova" in cluster.command("explain", "stock")[1]
    assert "did you mean 'stock'" in cluster.command("explain", "stok")[1]
    cluster.set_service("b", forced_down=True)
    assert "is down" in cluster.command("reset", "b")[1]


@releases.CLAIMS
def test_a_command_needs_an_admin_and_runs_once_and_only_in_time(open_cluster):
    cluster = open_cluster(1)
    admin, tenant = logins.api("admin"), logins.api("tenant")
    cluster.make_unreliable("a")
    assert "403" in logins.run(tenant, "explain", "a")[1]
    # An operator has shown the hypervisors to everybody.
    names = ("hypervisors:list-detail", "hypervisors:uptime", "services:list")
    opened = {f"os_compute_api:os-{name}": "@" for name in names}
    logins.load(nova_policy, policy.Rules.from_dict(opened))
    assert "admin role" in logins.run(tenant, "reset", "a")[1]

    path = f"/os-hypervisors/{host_commands._hypervisor(admin, 'a')}/uptime"

    def send(api: ComputeApi, command):
        view = api.send("2.53", "GET", path, request_id=command.request_id)
        return host_commands._result("a", view["hypervisor"]["uptime"])

    def reset():
        return Command(Verb.RESET, ticket=send(admin, Command(Verb.TICKET))["ticket"])

    def refused(api, command):
        with pytest.raises(BadInput, match="refuses"):
            send(api, command)
        assert send(admin, Command(Verb.EXPLAIN))["state"] == "unreliable"

    with mock.patch.object(remote_commands, "TICKET_LIFETIME", 0):
        refused(admin, reset())
    refused(admin, dataclasses.replace(reset(), verb=0xFF))
    refused(admin, Command(Verb.RESET))
    command = reset()
    refused(tenant, command)
    refused(logins.api("nova"), command)
    assert send(admin, command)["state"] == "reliable"
    cluster.await_state("a", "reliable")
    cluster.make_unreliable("a")
    refused(admin, command)
    command = reset()
    cluster.restart("a")
    refused(admin, command)


@pytest.mark.skipif(abilities.CLAIMS, reason="only Ocata lacks global request IDs")
def test_ocata_says_that_it_cannot(open_cluster):
    assert "Ocata" in open_cluster(1).command("explain", "a")[1]


def test_a_pause_has_a_reason_and_an_author(open_cluster):
    cluster = open_cluster(1)
    reason = 'Switch "Zürich" <b>' + "x" * 100
    (row,) = cluster.command("pause", "a", "--reason", reason)[1]
    assert (row["paused"], row["author"], row["reason"]) == ("a", "admin", reason)
    assert "too long" in cluster.command("pause", "--reason", "ü" * 40)[1]
    assert list(cluster.marks().pauses) == ["a"]
    with mock.patch.object(ComputeApi, "user_name", lambda _: "ü" * 255):
        assert cluster.command("pause", "--reason", "x" * 130)[0] == 0
    assert cluster.marks().pauses[""].author == "ü" * 10
