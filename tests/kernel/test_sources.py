"""What the sources report of errors that pass through Debian's kernel and tools."""

import pytest

from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.policy.lifecycle import Cause, State
from tests.kernel.server import CARD, CORRECTED, POISONED, PORT, record
from tools.labcloud.waiting import until

# IPMI's type of sensor, and two of its offsets.
MEMORY, CORRECTABLE, UNCORRECTABLE = 0x0C, 0, 1


def in_memory(severity, address):
    return ErrorCount(Component.MEMORY, severity, 1, place=Place(address=address))


def counts(errors):
    return [(each.component, each.severity, each.count) for each in errors]


def test_the_default_sources_watch_every_component(server):
    server.start_afresh("auto")
    assert server.result.cursors.keys() >= {"rasdaemon", "aer", "smart", "bmc"}
    assert (server.result.faults, dict(server.result.unwatched)) == ((), {})
    assert (server.health.state, server.result.conditions) == (State.RELIABLE, ())


def test_debians_rasdaemon_as_shipped_leaves_the_host_blind(server):
    server.start_rasdaemon(as_shipped=True)
    try:
        server.errors()
    finally:
        server.start_rasdaemon()
    assert server.result.blind
    assert "buffer_percent" in server.result.unwatched[Component.MEMORY]


def test_a_corrected_machine_check_counts_once_with_its_address(server):
    server.memory_error(CORRECTED, 0x5000040)
    assert server.errors() == [in_memory(Severity.CORRECTED, 0x5000040)]
    assert server.health.state is State.RELIABLE


def test_a_poisoned_page_counts_once_and_makes_a_suspect(server):
    address, before = server.allocate()(), server.corrupted_kib()
    server.memory_error(POISONED, address)
    until(lambda: server.corrupted_kib() == before + 4, "the page's isolation", 60)
    assert server.errors() == [in_memory(Severity.UNCORRECTED, address)]
    assert (server.health.state, server.health.cause) == (
        State.UNRELIABLE,
        Cause.UNCORRECTED,
    )
    assert [each.component for each in server.health.suspect_parts] == ["memory"]


def test_pcie_errors_that_sysfs_and_rasdaemon_both_have_count_once(server):
    server.recorded(server.corrected_pcie_error)
    assert server.errors() == [ErrorCount(Component.PCIE, Severity.CORRECTED, 1, PORT)]
    assert server.health.state is State.RELIABLE
    server.recorded(server.machine.monitor, "pcie_aer_inject_error card POISON_TLP")
    lost = ErrorCount(Component.PCIE, Severity.UNCORRECTED, 1, CARD)
    assert server.errors() == [lost]
    assert (server.health.state, server.health.part) == (State.UNRELIABLE, CARD)
    assert [e for _, e in server.call("totals") if e.part == CARD] == [lost]

    record("rasdaemon.sql", server.call("dump_rasdaemon"))
    for device, name in (PORT, "correctable"), (CARD, "nonfatal"), (CARD, "fatal"):
        file = f"aer_dev_{name}"
        record(file, server.shell(f"cat /sys/bus/pci/devices/{device}/{file}"))


@pytest.mark.parametrize(
    ("name", "bits", "code", "state"),
    [
        ("no-spare", 1, "no_spare", State.UNRELIABLE),
        ("hot", 2, "hot", State.RELIABLE),
        ("degraded", 4, "disk_failing", State.UNRELIABLE),
        ("read-only", 8, "read_only", State.UNRELIABLE),
    ],
)
def test_a_drives_warning_is_a_condition(server, name, bits, code, state):
    server.start_afresh("smart")
    server.warn_of_drive(bits)
    assert server.errors(polls=1) == []
    found = [(each.code, each.part) for each in server.result.conditions]
    assert found == [(code, "/dev/nvme0 (serial NVME0001)")]
    assert server.health.state is state
    query = "smartctl -j -i -H -A -l error -n standby,255 /dev/nvme0 -d nvme || true"
    record(f"smart-nvme-{name}.json", server.shell(query))


def test_the_bmcs_entries_count_once_though_its_log_fills_and_is_cleared(server):
    server.start_afresh("bmc")
    corrected = Component.MEMORY, Severity.CORRECTED
    server.log_in_bmc(MEMORY, CORRECTABLE)
    assert counts(server.errors()) == [(*corrected, 1)]
    server.log_in_bmc(MEMORY, UNCORRECTABLE)
    assert counts(server.errors()) == [(Component.MEMORY, Severity.UNCORRECTED, 1)]
    record("ipmitool-sel-elist.txt", server.shell("ipmitool sel elist 2>/dev/null"))

    server.log_in_bmc(MEMORY, CORRECTABLE, 126)
    assert counts(server.errors()) == [(*corrected, 126)]
    assert ["full" in each for each in server.result.faults] == [True]

    # The new entry gets the number of the very first.
    server.clear_bmc_log()
    server.log_in_bmc(MEMORY, CORRECTABLE)
    assert counts(server.errors()) == [(*corrected, 1)]
    assert server.result.faults == ()


def test_an_error_that_the_kernel_and_the_bmc_both_log_counts_once(server):
    server.start_afresh("rasdaemon", "bmc")
    server.memory_error(CORRECTED, 0x6000080)
    server.log_in_bmc(MEMORY, CORRECTABLE)
    [error] = server.errors()
    assert (error.count, error.place.address) == (1, 0x6000080)
