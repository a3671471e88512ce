"""A host with a suspect part, after its probation and beside Nova's own weighers."""

from nova_uniserver.demo.waiting import wait_until
from tests.functional.commands.test_fleet import rows
from tests.functional.commands.test_on_host import on
from tests.functional.site import UNCORRECTED

BRIEF = {"uniserver": {"probation": 1, "uncorrected_probation": 1}}


def test_high_priority_prefers_any_other_host_to_an_empty_suspect_one(open_cluster):
    cluster = open_cluster(3)
    cluster.add("worn", BRIEF, vcpus=64)
    cluster.machines["worn"].suffer(UNCORRECTED)
    wait_until(lambda: cluster.stats("worn")["uniserver_suspect"] == "True", "suspect")
    cluster.await_state("worn", "reliable")
    (part,) = rows(cluster, "part", "list")
    assert (part["host"], part["status"]) == ("worn", "suspect")
    first = rows(cluster, "host", "list")[0]
    assert (first["host"], first["suspect"]) == ("worn", "memory")

    cluster.boot(2, 4, host="c")
    assert cluster.host(cluster.boot(0)) == "worn"
    assert cluster.host(cluster.boot(3)) != "worn"
    server = cluster.boot(3, host="a")
    planned = {row["destination"] for row in rows(cluster, "host", "plan", "a")}
    assert planned in ({"b"}, {"c"}, {"b", "c"})

    cluster.watch()
    cluster.make_unreliable("a")
    cluster.await_move(server)
    cluster.await_status(server, "completed")
    second = cluster.host(server)
    assert second in ("b", "c")
    cluster.set_service("a", status="disabled")
    cluster.die(second)
    cluster.await_evacuation(server, source=second)
    assert {second, cluster.host(server)} == {"b", "c"}
    assert cluster.host(cluster.boot(3, 8)) == "worn"

    on(cluster, "worn", "reset")
    wait_until(lambda: cluster.stats("worn")["uniserver_suspect"] == "False", "reset")
