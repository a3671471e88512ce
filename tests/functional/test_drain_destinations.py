"""Which hosts the scheduler rules out for a drain, and how it says why."""

import functools

import pytest
from nova import exception
from nova.tests import fixtures

from nova_uniserver.compat import abilities
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.machine import MachineDriver


@pytest.fixture
def open_site(open_site):
    return functools.partial(open_site, recovery=True)


def on(store):
    return {"uniserver": {"disk_store": store}}


def test_a_drain_stays_within_its_store(open_site):
    site = open_site(0)
    site.add("a", on("east"))
    site.add("west", on("west"), vcpus=64)
    server = site.boot(3, host="a")
    site.make_unreliable("a")
    wait_until(lambda: {"error", "completed"} & set(site.statuses(server)), "a try")
    assert site.host(server) == "a"
    # Ocata's API does not show why a request has failed.
    rule = "disk store" if abilities.CLAIMS else ""
    site.await_event(Kind.WAITING, rule, reason="no_valid_host", server=server)
    site.add("b", on("east"))
    assert site.await_move(server) == "b"


def test_local_disks_are_copied_to_any_store(open_site):
    site = open_site(1)
    site.add("b", on("west"))
    server = site.boot(3, host="a")
    site.make_unreliable("a")
    assert site.await_move(server) == "b"


@releases.CLAIMS
def test_a_server_on_volumes_leaves_its_store(open_site):
    site = open_site(0)
    site.add("a", on("east"))
    site.add("b", on("west"))
    root = {
        "uuid": fixtures.CinderFixture.IMAGE_BACKED_VOL,
        "source_type": "volume",
        "destination_type": "volume",
        "boot_index": 0,
    }
    server = site.boot(3, host="a", imageRef="", block_device_mapping_v2=[root])
    site.make_unreliable("a")
    assert site.await_move(server) == "b"


@pytest.mark.parametrize(
    "step",
    [
        "pre_live_migration",
        pytest.param("check_can_live_migrate_destination", marks=releases.CLAIMS),
    ],
)
def test_a_retry_avoids_the_empty_host_where_it_failed(open_site, monkeypatch, step):
    site = open_site(1)
    # The weigher likes it less.
    site.add("b", {"uniserver_margins": {"mode": "extended"}})
    site.add("broken")
    server = site.boot(3, host="a")
    original, asked = getattr(MachineDriver, step), []

    def fail_there(driver, *args, **more):
        asked.append(driver.machine.name)
        if driver.machine.name == "broken":
            raise exception.NovaException("The hypervisor fails.")
        return original(driver, *args, **more)

    monkeypatch.setattr(MachineDriver, step, fail_there)
    site.make_unreliable("a")
    wait_until(lambda: len(asked) > 1, "a retry")
    assert asked[:2] == ["broken", "b"]
    assert site.await_move(server) == "b"


def test_a_refusal_names_its_rule_and_no_host(open_site):
    site = open_site(0, {"uniserver": {"max_unreliable_share": 1}})
    site.add("node-1")

    def refusal(*args, **more):
        message = site.try_boot(*args, **more)["fault"]["message"]
        assert message.startswith("No valid host was found.")
        assert "node-1" not in message
        return message

    hints = {"group": site.group("anti-affinity")}
    site.boot(0, hints=hints)
    by_filter = refusal(0, hints=hints)
    assert "ServerGroupAntiAffinityFilter" in by_filter
    assert "no host has room" not in by_filter
    assert "no host has room" in refusal(0, 8)
    site.make_unreliable("node-1")
    assert "state" in refusal(3)
