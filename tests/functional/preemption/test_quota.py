"""Nobody is evicted for a request that then fails on its quota."""

import importlib
import threading

import pytest
from nova import context, objects
from nova.tests import fixtures

from nova_uniserver.demo.client import Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases

# Before claims, the API reserved the quota and no request could fail on it later.
pytestmark = releases.CLAIMS
FROM_PLACEMENT = {"quota": {"count_usage_from_placement": True}}


def limit(resource, amount, user=None):
    """Set a quota. Nova's API would ask Keystone whether the project exists."""
    admin = context.get_admin_context()
    objects.Quotas.create_limit(admin, "tenant", resource, amount, user_id=user)


def unified_limits(site):
    keystone = site._nova.useFixture(fixtures.UnifiedLimitsFixture())
    others = ("class:MEMORY_MB", "class:DISK_GB", "server_metadata_items", "servers")
    files = ("files", "file_content_bytes", "file_path_bytes")
    plenty = [*others, *(f"server_injected_{each}" for each in files)]
    limits = {"class:VCPU": 1, **dict.fromkeys(plenty, 9999)}
    for name, amount in limits.items():
        keystone.create_registered_limit(resource_name=name, default_limit=amount)
    # Nova 29's fixture does not answer oslo.limit. Ocata has no such library.
    library = importlib.import_module("oslo_limit.fixture")
    site._nova.useFixture(library.LimitFixture(limits, {}))
    site._nova.flags(endpoint_id="compute", group="oslo_limit")
    site._nova.flags(driver="nova.quota.UnifiedLimitsDriver", group="quota")


def hold_back_the_scheduler(site, monkeypatch):
    """Return an event, until which no request gets past the scheduler."""
    go, place = threading.Event(), site.scheduler.place

    def later(*args):
        assert go.wait(60)
        return place(*args)

    monkeypatch.setattr(site.scheduler, "place", later)
    return go


@pytest.mark.parametrize(
    ("options", "restrict"),
    [
        pytest.param({}, lambda _: limit("instances", 1), id="instances"),
        pytest.param({}, lambda _: limit("ram", 512, "tenant"), id="user"),
        pytest.param(FROM_PLACEMENT, lambda _: limit("cores", 1), id="placement"),
        pytest.param(
            {},
            unified_limits,
            id="unified limits",
            marks=pytest.mark.skipif(
                not hasattr(fixtures, "UnifiedLimitsFixture"),
                reason="this release lacks a fixture for unified limits",
            ),
        ),
    ],
)
def test_boots_race_for_the_quota_of_one(small, monkeypatch, options, restrict):
    site, tenant = small(options=options), Client("tenant")
    site.fill("a", 0, 0, 0, 0, vcpus=1)
    site.add_worker()
    restrict(site)
    go, flavor = hold_back_the_scheduler(site, monkeypatch), site.admin.flavor(3)
    servers = [tenant.request("server", flavor) for _ in range(3)]
    go.set()
    statuses = [site.admin.await_idle(each)["status"] for each in servers]
    assert (statuses, len(site.evicted())) == (["ACTIVE", "ERROR", "ERROR"], 1)


def test_boots_within_the_quota_make_room_at_the_same_time(small):
    site, tenant = small(), Client("tenant")
    site.machines["a"].slow_disks.update(site.fill("a", 0, 0))
    limit("instances", 2)
    servers = [tenant.request("server", site.admin.flavor(3, 2)) for _ in range(2)]
    wait_until(lambda: len(site.events_of(Kind.EVICTING)) == 2, "two evictions")
    site.machines["a"].calm_down()
    assert [site.admin.await_idle(each)["status"] for each in servers] == ["ACTIVE"] * 2


def test_a_later_boot_that_needs_no_victim_leaves_the_quota_to_an_earlier(small):
    site, tenant = small(), Client("tenant")
    site.machines["a"].slow_disks.update(site.fill("a", 0, vcpus=4))
    site.add("b", vcpus=1)
    limit("instances", 1)
    first = tenant.request("first", site.admin.flavor(3, 4))
    site.await_event(Kind.EVICTING)
    second = tenant.request("second", site.admin.flavor(0))
    # A request that comes after it shows that it has had its time in the scheduler.
    site.try_boot(0, vcpus=2)
    site.machines["a"].calm_down()
    statuses = [site.admin.await_idle(each)["status"] for each in (first, second)]
    assert statuses == ["ACTIVE", "ERROR"]


def test_with_more_boots_in_line_than_can_wait_nobody_is_evicted(small, monkeypatch):
    site, tenant = small(max_concurrent=2), Client("tenant")
    site.fill("a", 0, vcpus=4)
    limit("instances", 1)
    place, turns = site.scheduler.place, [threading.Event() for _ in range(2)]

    def first_then_the_others(select, context, spec, servers):
        assert turns[spec.flavor.vcpus == 1].wait(60)
        return place(select, context, spec, servers)

    monkeypatch.setattr(site.scheduler, "place", first_then_the_others)
    first = tenant.request("first", site.admin.flavor(3, 4))
    for _ in range(2):
        tenant.request("later", site.admin.flavor(0))
    turns[0].set()
    status = site.admin.await_idle(first)["status"]
    turns[1].set()
    assert (status, site.evicted()) == ("ERROR", set())


@releases.CELLS
def test_a_boot_asks_no_cell_in_which_its_project_has_no_server(open_site, monkeypatch):
    site, asked = open_site(1, FROM_PLACEMENT, cells=2), []
    site.boot(0)
    monkeypatch.setattr(
        "nova_uniserver.compat.quota._unshelves",
        lambda context, *_: asked.append(context.cell_uuid) or [],
    )
    site.boot(0)
    assert asked == [site._nova.cell_mappings["cell1"].uuid]


def test_unshelves_race_for_quota_that_is_counted_from_placement(small, monkeypatch):
    site, tenant = small(options=FROM_PLACEMENT), Client("tenant")
    servers = [tenant.request("server", site.admin.flavor(3, 2)) for _ in range(2)]
    for each in servers:
        site.await_server(each, "ACTIVE")
        tenant.act(each, "shelve")
        site.await_server(each, "SHELVED_OFFLOADED")
    victims = site.fill("a", 0, 0)
    limit("cores", 2)
    go = hold_back_the_scheduler(site, monkeypatch)
    for each in servers:
        tenant.act(each, "unshelve")
    go.set()
    statuses = sorted(site.admin.await_idle(each)["status"] for each in servers)
    assert statuses == ["ACTIVE", "SHELVED_OFFLOADED"]
    assert len(site.evicted().intersection(victims)) == 1
