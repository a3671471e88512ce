import shutil

from tests.unit.sources.polling import Host

CARD = "0000:3b:00.0"


def test_only_each_devices_own_totals_count(tmp_path, sysfs):
    sysfs.card(CARD, cor=900)
    host = Host(tmp_path, "aer")
    sysfs.card(CARD, cor=905, nonfatal=1, fatal=1)
    assert host.poll() == {f"pcie corrected {CARD}": 5, f"pcie uncorrected {CARD}": 2}
    assert host.poll() == {}


def test_devices_come_and_go_without_a_fault(tmp_path, sysfs):
    sysfs.card("root")
    folder, host = sysfs.card(CARD, cor=900), Host(tmp_path, "aer")
    shutil.rmtree(folder)
    assert (host.poll(), host.faults) == ({}, "")
    sysfs.card(CARD, cor=2)
    assert host.poll() == {f"pcie corrected {CARD}": 2}


def test_a_counter_that_was_never_readable_brings_its_baseline(tmp_path, sysfs):
    sysfs.card(CARD, cor="n/a")
    host = Host(tmp_path, "aer")
    assert "'n/a' is not a whole number" in host.faults
    sysfs.card(CARD, cor=900)
    assert (host.poll(), host.faults) == ({}, "")


def test_a_machine_without_aer_is_blind(tmp_path):
    host = Host(tmp_path, "aer")
    assert host.blind
    assert "has AER counters" in host.faults
