"""A compute service retires pages, in a sysfs of the test's own."""

from unittest import mock

import pytest

from nova_uniserver.compat import privsep
from nova_uniserver.compute.health import state_file
from nova_uniserver.compute.manager import ComputeManager
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.reporting.events import Kind
from nova_uniserver.sources import reader
from nova_uniserver.sources.base import Reading
from tests.functional.commands.test_on_host import on
from tests.functional.machine import Machine

pytestmark = pytest.mark.skipif(not privsep.AVAILABLE, reason="Ocata retires no pages")
NO_SOURCES = {"uniserver_sources": {"enabled": []}}


class Memory:
    """A source whose errors have addresses."""

    name, survives_reboot = "memory", True

    def __init__(self):
        self.errors = []

    def fail(self, address, count, severity=Severity.CORRECTED):
        place = Place(address=address)
        self.errors.append(ErrorCount(Component.MEMORY, severity, count, "A1", place))

    def read(self, cursor, now):
        errors = list(self.errors)
        return Reading(
            errors[cursor["seen"] :] if cursor else [], {"seen": len(errors)}
        )


@pytest.fixture
def host(open_site, monkeypatch):
    import nova.privsep

    site, memory, machine = open_site(0), Memory(), Machine("a")
    # Nova's own function then writes the file, without a daemon that runs as root.
    monkeypatch.setattr(nova.privsep.sys_admin_pctxt, "client_mode", False)
    monkeypatch.setattr(
        reader, "linux_sources", lambda s: [memory] if s.enabled else []
    )
    offline = site.directory / "sys/devices/system/memory/soft_offline_page"
    offline.parent.mkdir(parents=True)
    offline.touch()
    machine.has_error_call = False
    site.start(machine)
    return site, memory, offline


def test_a_stuck_cell_is_retired_and_again_before_guests_start(host):
    site, memory, offline = host
    server = site.boot(2)
    site.add("b", NO_SOURCES)
    site.start_drains()
    memory.fail(0x1234_5678, 5000)
    site.await_event(Kind.RETIRED, host="a", reason="faulty_page")
    assert offline.read_text() == "0x12345000"
    memory.fail(0x1234_5678, 5000)
    site.await_polls("a")
    site.await_rounds()
    shown = on(site, "a", "explain").result
    assert (shown["state"], site.running_on(server)) == ("reliable", ["a"])
    assert shown["pages_retired_by"] == "nova-uniserver"
    assert shown["retired_pages"] == {"0x12345000": "A1"}
    assert shown["faulty_cells"] == {"A1": 1}
    path = state_file.location(site.directory, "a")
    wait_until(lambda: state_file.load(path).health.faults.pages, "the state file")

    offline.write_text("")
    seen, init_host = [], ComputeManager.init_host

    def watched(manager, *service):
        seen.append(offline.read_text())
        init_host(manager, *service)

    with mock.patch.object(ComputeManager, "init_host", watched):
        site.restart("a", reboot=True)
    assert (seen, site.admin.marks("a")) == (["0x12345000"], {"RELIABLE"})


def test_a_refused_page_drains_the_host(host):
    site, memory, offline = host
    server = site.boot(2)
    site.add("b", NO_SOURCES)
    site.start_drains()
    offline.unlink()
    offline.mkdir()
    memory.fail(0x7000, 2)
    site.await_event(Kind.STATE, host="a", reason="page_in_use")
    assert site.await_move(server) == "b"
    assert on(site, "a", "explain").result["refused_pages"] == {"0x7000": "A1"}


def test_a_page_that_has_lost_data_waits_for_a_reboot(host):
    site, memory, offline = host
    memory.fail(0x7000, 1, Severity.UNCORRECTED)
    site.await_state("a", "unreliable")
    site.restart("a")
    site.await_polls("a")
    shown = on(site, "a", "explain").result
    assert (shown["waiting_pages"], offline.read_text()) == ({"0x7000": "A1"}, "")
    assert [each["part"] for each in shown["suspect_parts"]] == ["A1"]
    gauges = {
        g.name: g.values for g in site.machines["a"].manager.settings.gauges.read()
    }
    assert gauges["host_suspect_part"] == {("a", "memory", "A1"): 1}

    site.restart("a", reboot=True)
    assert offline.read_text() == "0x7000"
