"""Victims come only from hosts that satisfy the request.

In each test, host a has the victim that matters least.
"""

import pytest

from nova_uniserver.reporting.events import Kind
from tests.functional import releases


@pytest.fixture
def full(small):
    def start(options=None):
        site = small(2, options)
        site.fill("a", 0, vcpus=4)
        return site, site.fill("b", 1, vcpus=4)[0]

    return start


def provider(site, host):
    (uuid,) = site.admin.placement.find([("name", host)])
    return f"/resource_providers/{uuid}"


def change(site, host, what, changed):
    placement, path = site.admin.placement, f"{provider(site, host)}/{what}"
    body = placement.call("GET", path)
    placement.call("PUT", path, body | {what: changed(body[what])})


def aggregate(site, host, **fields):
    body = {"aggregate": {"name": "aggregate", **fields}}
    made = site.admin.call("POST", "/os-aggregates", body)["aggregate"]["id"]
    path = f"/os-aggregates/{made}/action"
    site.admin.call("POST", path, {"add_host": {"host": host}})
    return path


def test_an_availability_zone(small):
    site = small(2)
    aggregate(site, "b", availability_zone="east")
    site.fill("a", 0, vcpus=4)
    victims = site.fill("b", 1, vcpus=4)
    site.boot(3, availability_zone="east")
    assert site.evicted() == set(victims)


@pytest.mark.parametrize(("host", "rule"), [("b", "required"), ("a", "forbidden")])
@releases.TRAITS
def test_a_trait(full, host, rule):
    site, victim = full()
    site.admin.placement.call("PUT", "/traits/CUSTOM_FAST")
    change(site, host, "traits", lambda old: [*old, "CUSTOM_FAST"])
    site.boot(3, extra_specs={"trait:CUSTOM_FAST": rule})
    assert site.evicted() == {victim}


def test_an_enabled_filter(full):
    filters = ["ComputeFilter", "AggregateInstanceExtraSpecsFilter"]
    site, victim = full({"filter_scheduler": {"enabled_filters": filters}})
    path = aggregate(site, "b")
    site.admin.call("POST", path, {"set_metadata": {"metadata": {"ssd": "yes"}}})
    site.boot(3, extra_specs={"aggregate_instance_extra_specs:ssd": "yes"})
    assert site.evicted() == {victim}


def test_a_filter_that_counts_servers_sees_the_victims_gone(full):
    counted = {"enabled_filters": ["NumInstancesFilter"], "max_instances_per_host": 1}
    site, victim = full({"filter_scheduler": counted})
    site.boot(3, min_count=2, max_count=2)
    assert victim in site.evicted()


@pytest.mark.parametrize("trouble", ["disabled", "down", "unreliable"])
def test_a_host_that_takes_no_such_server(full, trouble):
    site, victim = full()
    if trouble == "unreliable":
        site.make_unreliable("a")
    else:
        how = {"forced_down": True} if trouble == "down" else {"status": "disabled"}
        site.set_service("a", **how)
    site.boot(3)
    assert site.evicted() == {victim}


def test_a_named_host(full):
    site, victim = full()
    site.boot(3, host="b")
    assert site.evicted() == {victim}


@pytest.mark.parametrize(
    ("policy", "host"), [("anti-affinity", "a"), ("affinity", "b")]
)
def test_a_server_group(small, policy, host):
    site = small(2)
    hints = {"group": site.group(policy)}
    # A member is no victim, although its going would make room.
    site.boot(0, vcpus=2, host=host, hints=hints)
    site.fill("a", *([0] if host == "a" else [0, 0]))
    victims = site.fill("b", *([1] if host == "b" else [1, 2]))
    assert site.host(site.boot(3, vcpus=2, hints=hints)) == "b"
    assert site.evicted() == {victims[0]}


@pytest.mark.parametrize(("policy", "hosts"), [("anti-affinity", 2), ("affinity", 1)])
def test_several_servers_of_a_group(small, policy, hosts):
    site = small(2)
    site.fill("a", 0, 1)
    site.fill("b", *([1, 1] if hosts == 2 else [0, 2]))
    hints = {"group": site.group(policy)}
    site.boot(3, vcpus=2, name="new", hints=hints, min_count=2, max_count=2)
    new = [each["id"] for each in site.admin.servers() if "new" in each["name"]]
    for server in new:
        site.await_server(server, "ACTIVE")
    assert len({site.host(server) for server in new}) == hosts
    assert len(site.evicted()) == 2


@releases.CELLS
def test_a_cell(open_site):
    site = open_site(hosts=0, cells=2)
    for name, cell in (("a", "cell2"), ("b", "cell1"), ("c", "cell1")):
        site.add(name, vcpus=4, cell=cell)
    (elsewhere,), (victim,) = site.fill("a", 0, vcpus=4), site.fill("b", 1, vcpus=4)
    (server,) = site.fill("c", 3, vcpus=4)
    site.start_drains()
    site.make_unreliable("c")
    assert site.await_move(server, "c") == "b"
    assert site.evicted() == {victim}

    site.boot(3)
    assert site.evicted() == {victim, elsewhere}


@releases.RESOURCE_SPECS
def test_any_resource_class_with_its_ratio_and_reserve(small):
    site = small()
    site.admin.placement.call("PUT", "/resource_classes/CUSTOM_SEAT")
    seats = {"CUSTOM_SEAT": {"total": 3, "reserved": 1, "allocation_ratio": 1.5}}
    change(site, "a", "inventories", lambda old: old | seats)
    site.boot(0)
    victim = site.boot(1, extra_specs={"resources:CUSTOM_SEAT": "2"})
    assert site.refuses(3, extra_specs={"resources:CUSTOM_SEAT": "4"})
    assert site.evicted() == set()
    site.boot(3, extra_specs={"resources:CUSTOM_SEAT": "3"})
    assert site.evicted() == {victim}


@pytest.mark.parametrize(
    ("extra_specs", "reason"),
    [
        ({"hw:numa_nodes": "1"}, "numa_or_pci"),
        ({"pci_passthrough:alias": "card:1"}, "numa_or_pci"),
        pytest.param(
            {"resources1:VCPU": "1"}, "resource_groups", marks=releases.RESOURCE_SPECS
        ),
    ],
)
def test_what_a_hold_cannot_cover_evicts_nobody(small, extra_specs, reason):
    alias = '{"name": "card", "vendor_id": "8086", "product_id": "1520"}'
    site = small(options={"pci": {"alias": [alias]}})
    site.fill("a", 0, vcpus=4)
    assert site.refuses(3, extra_specs=extra_specs)
    assert site.events_of(Kind.NO_ROOM, reason=reason)
    assert site.evicted() == set()
