"""The command host plan knows what earlier evictions mean for the next."""


def test_the_plan_takes_turns_and_counts_only_rescues_against_the_cap(open_ward):
    ward = open_ward(2, {"uniserver_preemption": {"max_evictions_per_hour": 1}}, 1)
    first, second = ward.boot(3, host="a"), ward.boot(3, host="b")
    ward.add("c", vcpus=2)
    victims = ward.fill("c", 0, 0, vcpus=1)
    ward.delete(ward.boot(3))
    (earlier,) = ward.evicted()
    ward.admin.act(earlier, "unshelve")
    ward.await_server(earlier, "ACTIVE")
    (other,) = set(victims) - {earlier}

    def plan(host):
        status, rows = ward.command("host", "plan", host)
        assert status == 0, rows
        return {row["server"]: row["outcome"] for row in rows}

    assert plan("a") == {first: "evacuated", other: "evicted"}
    ward.watch()
    ward.die("a")
    ward.await_rescue(first)
    assert ward.status(other) == "SHELVED_OFFLOADED"
    assert plan("b") == {second: "stranded"}
