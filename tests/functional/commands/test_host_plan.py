"""The command host plan knows what earlier evictions mean for the next."""

from nova_uniserver.status import plans as plans_module


def test_the_plan_takes_turns_and_counts_only_rescues_against_the_cap(open_cluster):
    cluster = open_cluster(
        2, {"uniserver_preemption": {"max_evictions_per_hour": 1}}, 1
    )
    first, second = cluster.boot(3, host="a"), cluster.boot(3, host="b")
    cluster.add("c", vcpus=2)
    victims = cluster.fill("c", 0, 0, vcpus=1)
    cluster.delete(cluster.boot(3))
    (earlier,) = cluster.evicted()
    cluster.admin.act(earlier, "unshelve")
    cluster.await_server(earlier, "ACTIVE")
    (other,) = set(victims) - {earlier}

    def plan(host):
        status, rows = cluster.command("host", "plan", host)
        assert status == 0, rows
        return {row["server"]: row["outcome"] for row in rows}

    assert plan("a") == {first: "evacuated", other: "evicted"}
    cluster.watch()
    cluster.die("a")
    cluster.await_evacuation(first)
    assert cluster.status(other) == "SHELVED_OFFLOADED"
    assert plan("b") == {second: "stranded"}


def test_a_shortlist_gives_the_same_plan_and_grows_if_it_has_no_room(
    open_cluster, monkeypatch
):
    cluster = open_cluster(3, vcpus=2)
    cluster.boot(3, vcpus=2, host="a")
    cluster.boot(3, vcpus=2, host="b")

    def plans():
        """Return the plan on all hosts, and that with a shortlist of one."""
        whole = cluster.command("host", "plan", "a")
        with monkeypatch.context() as patch:
            patch.setattr(plans_module, "LARGE_FLEET", 1)
            patch.setattr(plans_module, "_SPARE_HOSTS", 0)
            assert cluster.command("host", "plan", "a") == whole
        return [(row["outcome"], row["destination"]) for row in whole[1]]

    assert plans() == [("evacuated", "c")]
    cluster.fill("c", 0, 0, vcpus=1)
    assert plans() == [("evacuated", "c"), ("evicted", None), ("evicted", None)]
