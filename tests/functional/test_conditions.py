"""A host's verdict on its disks' conditions, and while it is blind for memory."""

import pytest

from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional.commands.test_on_host import on
from tests.functional.machine import Machine
from tests.functional.test_host_health import DAY, skip_time, states
from tests.unit.sources.disks import Disks, case
from tests.unit.sources.sysfs import Sysfs


@pytest.fixture
def site(open_site):
    return open_site(hosts=0)


@pytest.fixture
def disks(site):
    return Disks(site.directory)


def start(site, disks, *, ecc=True):
    if ecc:
        Sysfs(site.directory / "sys").controller()
    machine = site.machines.get("a") or Machine("a")
    machine.has_error_call = False
    sources = {
        "enabled": ["edac", "smart"],
        "smartctl_command": " ".join(disks.command),
        "smart_device": ["sda"],
        "smart_interval": 0.01,
    }
    return site.start(machine, {"uniserver_sources": sources})


def test_a_disk_that_fails_at_the_first_start_counts_until_it_is_replaced(site, disks):
    disks.answer("sda", case("failed"), 24)
    machine = start(site, disks)
    assert site.admin.marks("a") == {"UNRELIABLE"}
    assert "CASE0001" in site.events_of(Kind.FAILING_PART)[0].facts["part"]

    skip_time(site, 30 * DAY)
    assert on(site, "a", "reset").result["state"] == "unreliable"
    condition = on(site, "a", "explain").result["conditions"][0]
    assert (condition["code"], condition["failing"]) == ("disk_failing", True)

    site.stop(machine)
    disks.answer("sda", "", 1)
    machine.boot()
    start(site, disks)
    skip_time(site, 30 * DAY)
    assert states(site) == ["unreliable"]

    disks.disk(serial="NEW")
    site.await_state("a", "reliable")


def test_a_disk_that_takes_its_verdict_back_has_not_been_repaired(site, disks):
    disks.disk(passed=False, status=8)
    start(site, disks)
    disks.disk()
    wait_until(lambda: not on(site, "a", "explain").result["conditions"], "its end")
    assert states(site) == ["unreliable"]
    skip_time(site, DAY)
    site.await_state("a", "reliable")


def test_a_disk_that_is_hot_again_and_again_is_one_alert_and_no_drain(site, disks):
    disks.disk(serial=case("nvme-hot")["serial_number"])
    start(site, disks)

    def conditions():
        assert states(site) == ["reliable"]
        return on(site, "a", "explain").result.get("conditions")

    for _ in range(2):
        disks.answer("sda", case("nvme-hot"), 8)
        wait_until(conditions, "the condition")
        disks.disk(serial=case("nvme-hot")["serial_number"])
        wait_until(lambda: not conditions(), "its end")
    (alert,) = site.events_of(Kind.PART_WARNING)
    assert alert.facts["condition"] == "hot"


def test_a_host_that_is_blind_for_memory_still_judges_its_disks(site, disks):
    disks.ata((187, "Reported_Uncorrect", "0"))
    start(site, disks, ecc=False)
    assert site.admin.marks("a") == {"RELIABLE", "BLIND"}
    disks.ata((187, "Reported_Uncorrect", "1"))
    site.await_state("a", "unreliable")
    skip_time(site, 8 * DAY)
    site.await_state("a", "reliable")
    assert site.admin.marks("a") == {"RELIABLE", "BLIND"}
