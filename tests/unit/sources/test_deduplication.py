"""An error that two sources see counts once, and keeps its part's name."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nova_uniserver.policy.health.injection import as_errors
from nova_uniserver.sources import deduplication, reader
from tests.unit.sources.polling import Host

pytestmark = pytest.mark.usefixtures("patient")
A1 = "memory corrected DIMM_A1"


@pytest.fixture
def host(tmp_path, sysfs, ras):
    sysfs.dimm("DIMM_A1", 50)
    sysfs.card("x")
    return Host(tmp_path, "edac", "rasdaemon", "aer")


def test_at_one_poll(host, sysfs, ras):
    sysfs.dimm("DIMM_A1", 53)
    ras.memory(3)
    ras.add("mce_record", status=-(1 << 63) | 0x91)
    sysfs.card("x", cor=1)
    ras.add("aer_event", err_type="Corrected", dev_name="x")
    assert host.poll() == {A1: 3, "pcie corrected x": 1}


def test_however_long_the_other_source_is_out(host, sysfs, ras):
    sysfs.dimm("DIMM_A1", 53)
    ras.memory(3)
    away = ras.path.rename(ras.path.with_name("away"))
    assert [host.poll(), host.poll(86400)] == [{A1: 3}, {}]
    away.rename(ras.path)
    ras.memory(1)
    assert host.poll() == {A1: 1}


def test_what_one_source_missed_does_not_hide_its_later_errors(host, sysfs, ras):
    sysfs.dimm("DIMM_A1", 53)
    assert [host.poll(), host.poll(deduplication.WINDOW)] == [{}, {A1: 3}]
    ras.memory(2)
    assert host.poll() == {A1: 2}


def date(seconds):
    return time.strftime("%Y-%m-%d %H:%M:%S +0100", time.gmtime(seconds + 3600))


def test_a_row_that_is_recorded_late_counts_once_and_hides_no_new_one(host, sysfs, ras):
    sysfs.dimm("DIMM_A1", 350, ue=1)
    assert host.poll() == {"memory uncorrected DIMM_A1": 1}
    happened = date(host.now - 5)
    assert (host.poll(100), host.poll(86400)) == ({A1: 300}, {})
    ras.memory(2, timestamp=date(host.now))
    assert host.poll() == {A1: 2}
    # Each CPU has a buffer of its own.
    ras.memory(200, timestamp=happened)
    assert host.poll() == {}
    ras.memory(104, timestamp=happened)
    ras.memory(1, "Uncorrected", timestamp=happened)
    assert host.poll() == {A1: 4}


def test_a_rasdaemon_that_is_not_woken_is_late_whatever_its_clock_says(
    host, sysfs, ras
):
    (folder := sysfs.root / "kernel/tracing/instances/rasdaemon").mkdir(parents=True)
    (folder / "buffer_percent").write_text("50\n")
    sysfs.dimm("DIMM_A1", 53)
    assert [host.poll(), host.poll(100)] == [{A1: 3}, {}]
    ras.memory(3, timestamp="2554-07-21 23:34:33 +0000")
    assert host.poll(86400) == {}


def test_a_row_that_is_recorded_after_a_reset_does_not_count_again(host, sysfs, ras):
    sources = reader.linux_sources(host.settings)
    service = reader.Reader(sources, host.cursors, rebooted=False, timeout=60)
    sysfs.dimm("DIMM_A1", 50, ue=1)
    assert service.read(20).errors
    service.reset_baselines()
    service.read(100)
    ras.memory(1, "Uncorrected", timestamp=date(15))
    assert service.read(86400).errors == ()


def test_a_deferred_error_is_not_also_an_uncorrected_one(host, sysfs, ras):
    sysfs.dimm("DIMM_A1", 50, ue=1)
    ras.memory(1, "Deferred")
    assert host.poll() == {"memory deferred DIMM_A1": 1}


@given(st.lists(st.tuples(st.integers(0, 9), st.sets(st.sampled_from("abc")))))
def test_sources_that_answer_in_any_order_count_each_error_once(polls):
    expected, unread, counted = {}, dict.fromkeys("abc", 0), 0
    for tick, (new, answering) in enumerate([*polls, (0, "abc")]):
        unread = {name: count + new for name, count in unread.items()}
        reports = {name: [as_errors(unread[name])] for name in sorted(answering)}
        unread |= dict.fromkeys(answering, 0)
        news, expected, _ = deduplication.drop_duplicates(
            expected, reports, "abc", tick * 1000
        )
        counted += sum(each.count for each in news)
    assert (counted, expected) == (sum(new for new, _ in polls), {})


def test_edac_names_dimms_by_label_or_place_and_keeps_the_rest(tmp_path, sysfs):
    sysfs.dimm("DIMM_A1", 50)
    sysfs.write("mc/mc0/dimm4/dimm_ce_count", 0)
    sysfs.write("mc/mc0/dimm4/dimm_label", "")
    host = Host(tmp_path, "edac")
    sysfs.dimm("DIMM_A1", 53)
    sysfs.write("mc/mc0/dimm4/dimm_ce_count", 2)
    sysfs.write("mc/mc0/ce_count", 56)
    assert host.poll() == {
        A1: 3,
        "memory corrected mc0/dimm4": 2,
        "memory corrected": 1,
    }


def test_older_kernels_name_them_by_row_and_channel(tmp_path, sysfs):
    for count in (0, 4):
        for name in ("ce_count", "csrow1/ce_count", "csrow1/ch0_ce_count"):
            sysfs.write(f"mc/mc0/{name}", count)
        sysfs.write("mc/mc0/ue_count", 0)
        sysfs.write("mc/mc0/csrow1/ch0_dimm_label", "DIMM_A1")
        if not count:
            host = Host(tmp_path, "edac")
    assert host.poll() == {A1: 4}
