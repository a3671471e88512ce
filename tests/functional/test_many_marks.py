"""A large fleet's trust marks are kept apart from those that each fence writes."""

from nova_uniserver.cloud.marks.aggregate import NAME, MarkStore, Trust, Until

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
    assert list(aggregates()[NAME]["metadata"]) == ["uniserver:trust:kept"]

    api.call("DELETE", f"/os-aggregates/{aggregates()[NAME]['id']}")
    write((Until, "a", Until(1)))
    assert list(aggregates()[NAME]["metadata"]) == ["uniserver:pause:a"]
    assert len(list(MarkStore(api).erase())) == 2
    assert not aggregates()
