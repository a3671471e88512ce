"""Every service goes by what an admin sets for one server, and its owner cannot."""

from nova import context, objects
from nova import policy as nova_policy
from nova.compute import rpcapi
from oslo_policy import policy

from nova_uniserver.cloud.host_commands import Command
from nova_uniserver.demo.client import IMAGE, Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy import priority
from nova_uniserver.policy.priority import OVERRIDE_ACTION, OWN_EXEMPT, OWN_PRIORITY
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.commands import logins

pytestmark = releases.CLAIMS


def change(cluster, *words):
    status, shown = cluster.command("server", *words)
    assert status == 0, shown
    return shown["priority"], shown["exempt"]


def own(cluster, server):
    return priority.overrides(cluster.admin.server(server)["flavor"]["extra_specs"])


def record(server):
    return objects.Instance.get_by_uuid(context.get_admin_context(), server, ["flavor"])


def test_the_scheduler_evicts_by_it(open_cluster):
    cluster = open_cluster(1, vcpus=3)
    raised, exempt, lowered = cluster.fill("a", 0, 0, 3, vcpus=1)
    assert change(cluster, "set", raised, "--priority", "3") == (3, False)
    assert change(cluster, "set", exempt, "--exempt") == (0, True)
    assert cluster.refuses(2)
    assert change(cluster, "set", lowered, "--priority", "1") == (1, False)
    cluster.boot(2)
    assert cluster.evicted() == {lowered}
    cluster.await_server(lowered, "SHELVED_OFFLOADED")
    assert own(cluster, lowered) == {OWN_PRIORITY: "1"}
    assert "on no host" in cluster.command("server", "unset", lowered)[1]
    assert "--priority" in cluster.command("server", "set", raised)[1]


def test_victims_are_restored_by_it(open_cluster):
    cluster = open_cluster(1, vcpus=2)
    raised, lowered = cluster.fill("a", 0, 1, vcpus=1)
    change(cluster, "set", raised, "--priority", "1")
    change(cluster, "set", lowered, "--priority", "0")
    first, _ = cluster.boot(3), cluster.boot(3)
    assert cluster.evicted() == {raised, lowered}
    cluster.watch()
    cluster.delete(first)
    cluster.await_server(raised, "ACTIVE")
    assert cluster.status(lowered) == "SHELVED_OFFLOADED"
    assert own(cluster, raised) == {OWN_PRIORITY: "1"}


def test_the_calls_do_not_grow_with_the_servers(open_cluster):
    cluster = open_cluster(1)
    cluster.boot(0, name="db")

    def calls():
        before = len(cluster.endpoints.requests)
        for words in ("server set db --exempt", "explain a", "reset a", "drill a end"):
            assert cluster.command(*words.split())[0] == 0
        return sum(each[0] == "admin" for each in cluster.endpoints.requests[before:])

    few = calls()
    cluster.fill("a", 0, 1, 2, vcpus=1)
    assert calls() == few


def test_drains_and_evacuations_go_by_it_and_it_follows_the_server(open_cluster):
    cluster = open_cluster(3)
    low, high = cluster.boot(0, host="a", name="db"), cluster.boot(3, host="a")
    assert change(cluster, "set", "db", "--priority", "2") == (2, False)
    assert change(cluster, "set", high, "--exempt", "--priority", "2") == (2, True)
    assert cluster.machines["a"].manager.settings.rank(record(high)).exempt
    assert cluster.command("host", "show", "a")[1]["servers"] == {"priority 2": 2}
    cluster.watch()
    cluster.make_unreliable("a")
    cluster.await_move(low)
    cluster.await_event(Kind.STRANDED, server=high)
    assert not cluster.migrations(high)
    assert change(cluster, "unset", high, "--exempt") == (2, False)
    host = cluster.await_move(high)

    cluster.die(host)
    cluster.await_evacuation(high, source=host)
    assert own(cluster, high) == {OWN_PRIORITY: "2"}
    assert change(cluster, "unset", high) == (3, False)
    rows = cluster.command("server", "history", high)[1]
    assert [r["by"] for r in rows if r["action"] == OVERRIDE_ACTION] == ["admin"] * 3


def test_its_owner_can_neither_erase_nor_forge_it(open_cluster):
    cluster, owner = open_cluster(2), Client("tenant")
    first, second = cluster.admin.flavor(3), cluster.admin.flavor(2, 2)
    server = owner.request("theirs", first, metadata={OWN_EXEMPT: "true"})
    cluster.await_server(server, "ACTIVE")
    stale = record(server)
    assert change(cluster, "set", server, "--priority", "0") == (0, False)

    def kept_after(action, arguments, status):
        owner.act(server, action, arguments)
        cluster.await_server(server, status)
        assert own(cluster, server) == {OWN_PRIORITY: "0"}, action

    # A request that has read the server before the change saves it afterwards.
    stale.flavor = stale.flavor
    stale.save()
    wait_until(lambda: own(cluster, server), "the host to store the change again")

    kept_after("rebuild", {"imageRef": IMAGE}, "ACTIVE")
    kept_after("resize", {"flavorRef": second}, "VERIFY_RESIZE")
    assert "confirm or revert" in cluster.command("server", "unset", server)[1]
    kept_after("revertResize", None, "ACTIVE")
    kept_after("shelve", None, "SHELVED_OFFLOADED")
    kept_after("unshelve", None, "ACTIVE")
    kept_after("resize", {"flavorRef": second}, "VERIFY_RESIZE")
    kept_after("confirmResize", None, "ACTIVE")
    cluster.edit(server, task_state="image_snapshot")
    assert "busy" in cluster.command("server", "unset", server)[1]
    cluster.edit(server, task_state=None)

    # An operator has shown their servers' diagnostics to the owners.
    opened = {"os_compute_api:os-server-diagnostics": "@"}
    logins.load(nova_policy, policy.Rules.from_dict(opened))
    request = Command.override({OWN_PRIORITY: "3"}).request_id
    path = f"/servers/{server}/diagnostics"
    answer = logins.api("tenant").send("2.47", "GET", path, request_id=request)
    assert "admin role" in answer["uniserver"]
    assert own(cluster, server) == {OWN_PRIORITY: "0"}
    assert "uniserver" not in logins.api("tenant").send("2.47", "GET", path)
    assert change(cluster, "unset", server) == (2, False)


def test_a_resize_is_placed_by_it_and_avoids_a_host_that_would_drop_it(open_cluster):
    cluster = open_cluster(2)
    cluster.add("stock", stock=True)
    server = cluster.boot(0, host="a")
    change(cluster, "set", server, "--priority", "3")
    # Low priority could use this host as a last resort.
    cluster.make_unreliable("b")
    cluster.admin.act(server, "resize", {"flavorRef": cluster.admin.flavor(0, 2)})
    wait_until(lambda: cluster.statuses(server) in (["error"], ["finished"]), "its end")
    assert cluster.statuses(server) == ["error"]
    cluster.await_server(server, "ACTIVE")

    cluster.admin.act(server, "migrate")
    cluster.await_server(server, "VERIFY_RESIZE")
    cluster.admin.act(server, "confirmResize")
    cluster.await_server(server, "ACTIVE")
    assert (cluster.host(server), own(cluster, server)) == (
        "stock",
        {OWN_PRIORITY: "3"},
    )
    assert "stock Nova" in cluster.command("server", "unset", server)[1]


def test_a_request_that_has_read_the_server_before_the_change_keeps_it(
    open_cluster, monkeypatch
):
    cluster = open_cluster(2)
    server = cluster.boot(3, host="a")
    stale = record(server).flavor
    change(cluster, "set", server, "--exempt")
    destination = cluster.machines["b"].manager
    prepare = destination._prep_resize

    def with_the_old_flavor(context, image, instance, *args, **more):
        instance.flavor = stale
        return prepare(context, image, instance, *args, **more)

    monkeypatch.setattr(destination, "_prep_resize", with_the_old_flavor)
    cluster.admin.act(server, "resize", {"flavorRef": cluster.admin.flavor(0, 2)})
    cluster.await_server(server, "VERIFY_RESIZE")
    assert own(cluster, server) == {OWN_EXEMPT: "true"}

    shelved = cluster.boot(3, host="a")
    stale = record(shelved).flavor
    change(cluster, "set", shelved, "--priority", "0")
    cast = rpcapi.ComputeAPI.shelve_instance

    def after_saving_the_old_flavor(api, context, instance, **more):
        instance.flavor = stale
        instance.save()
        return cast(api, context, instance, **more)

    monkeypatch.setattr(
        rpcapi.ComputeAPI, "shelve_instance", after_saving_the_old_flavor
    )
    cluster.admin.act(shelved, "shelve")
    cluster.await_server(shelved, "SHELVED_OFFLOADED")
    assert own(cluster, shelved) == {OWN_PRIORITY: "0"}
