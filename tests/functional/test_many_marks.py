"""A large fleet's trust marks are kept apart from those that each fence writes."""

from nova_uniserver.cloud.marks import cached
from nova_uniserver.cloud.marks.aggregate import (
    NAME,
    TRUST_REVISION,
    MarkStore,
    Trust,
    Until,
)

OLD, NEW = Trust(("old",)), Trust(("new",))


def test_many_trust_marks_get_an_aggregate_of_their_own(open_site):
    api, hosts = open_site(0).admin, [f"host-{number}" for number in range(200)]

    def write(*changes):
        MarkStore(api).write(*changes)

    def aggregates():
        return {a["name"]: a for a in api.call("GET", "/os-aggregates")["aggregates"]}

    write((Trust, "changed", OLD), (Trust, "revoked", OLD), (Trust, "kept", OLD))
    assert aggregates().keys() == {NAME}
    write(*((Trust, host, OLD) for host in hosts))
    write((Trust, "changed", NEW), (Trust, "revoked", None), (Trust, hosts.pop(), None))
    found = MarkStore(api).read()
    assert found.trust == dict.fromkeys([*hosts, "kept"], OLD) | {"changed": NEW}
    assert found.aggregates == (NAME,)
    assert set(aggregates()[NAME]["metadata"]) == {
        "uniserver:trust:kept",
        TRUST_REVISION,
    }

    api.call("DELETE", f"/os-aggregates/{aggregates()[NAME]['id']}")
    write((Until, "a", Until(1)))
    assert list(aggregates()[NAME]["metadata"]) == ["uniserver:pause:a"]
    assert len(list(MarkStore(api).erase())) == 2
    assert not aggregates()


def test_a_large_fleets_aggregates_are_listed_only_after_a_change_of_trust(
    open_site, monkeypatch
):
    monkeypatch.setattr(cached, "_LARGE", 100)
    api, lists = open_site(1).admin, []
    other, store = MarkStore(api), cached.CachingMarkStore(api, "rack")
    rack = api.call("POST", "/os-aggregates", {"aggregate": {"name": "r"}})["aggregate"]
    for action in (
        {"add_host": {"host": "a"}},
        {"set_metadata": {"metadata": {"rack": "r"}}},
    ):
        api.call("POST", f"/os-aggregates/{rack['id']}/action", action)
    other.write(*((Trust, f"host-{number}", OLD) for number in range(101)))
    store.read()
    other.write((Until, "a", Until(2e9)))
    fetch = MarkStore._fetch
    monkeypatch.setattr(MarkStore, "_fetch", lambda s: lists.append(s) or fetch(s))

    store.quarantine(store.read().racks["a"], 2e9)
    found = store.read()
    assert found.paused("a")
    assert found.racks["a"].quarantine == Until(2e9)
    assert store not in lists

    other.write((Trust, "host-0", None))
    assert "host-0" not in store.read().trust
    assert lists.count(store) == 1

    list(other.erase())
    assert not store.read().pauses
