"""Placement grants two claims for the same room, as it can on MariaDB.

SQLite has no such race, so one write here skips placement's check of capacity. The
lab's test_placement.py has the real race.
"""

import uuid
from unittest import mock

import pytest
from keystoneauth1.exceptions import ConnectFailure
from nova.scheduler.client.report import SchedulerReportClient

from nova_uniserver.cloud.placement import Claim, PlacementApi
from nova_uniserver.demo.client import HOST
from tests.functional import releases

pytestmark = [releases.CLAIMS, releases.PLACEMENT]


@pytest.fixture
def race(monkeypatch):
    """Let a rival take vCPUs on a host, unseen by the next call of a method."""

    def arrange(site, host, vcpus, owner, method):
        api, rival = site.admin.placement, str(uuid.uuid4())
        (provider,) = api.find([("name", host)])
        original = getattr(owner, method)

        def racing(*args, **more):
            monkeypatch.setattr(owner, method, original)
            api.write({rival: Claim({provider: {"VCPU": vcpus}}, "rival", "rival")})
            with mock.patch(
                "placement.objects.allocation._check_capacity_exceeded", return_value={}
            ):
                return original(*args, **more)

        monkeypatch.setattr(owner, method, racing)
        return rival

    return arrange


def test_a_boot_that_loses_the_race_goes_to_another_host(open_site, race):
    site = open_site(hosts=1, vcpus=4)
    site.add("b", {"uniserver_margins": {"mode": "extended"}}, vcpus=4)
    rival = race(site, "a", 2, SchedulerReportClient, "_put_allocations")
    server = site.boot(3, vcpus=3)
    assert site.allocations() == {"a": {rival}, "b": {server}}


def test_an_evacuation_that_loses_the_race_keeps_its_source(open_site, race):
    site = open_site(hosts=2, vcpus=4)
    server = site.boot(3, vcpus=3, host="a")
    site.stop(site.machines["a"])
    site.set_service("a", forced_down=True)
    rival = race(site, "b", 2, SchedulerReportClient, "_put_allocations")
    site.admin.act(server, "evacuate", {})
    assert site.admin.await_idle(server)[HOST] == "a"
    assert site.allocations() == {"a": {server}, "b": {rival}}


def test_a_hold_that_loses_its_free_room_is_planned_again(open_site, race):
    site = open_site(hosts=1, vcpus=6)
    victims = site.fill("a", 0, 0)
    rival = race(site, "a", 2, PlacementApi, "write")
    newcomer = site.boot(3, vcpus=4)
    assert site.evicted() == set(victims)
    assert site.allocations() == {"a": {newcomer, rival}}


def test_a_scheduler_that_starts_without_placement_checks_its_claims(open_site, race):
    site = open_site(hosts=1, vcpus=4)
    connect = "nova.scheduler.client.report.report_client_singleton"
    with mock.patch(connect, side_effect=ConnectFailure):
        late = type(site.scheduler)()
    rival = race(site, "a", 2, SchedulerReportClient, "_put_allocations")
    with mock.patch.object(
        site.scheduler, "select_destinations", late.select_destinations
    ):
        assert site.refuses(0, vcpus=3)
    assert site.allocations() == {"a": {rival}}
