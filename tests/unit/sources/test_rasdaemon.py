import contextlib
import sqlite3
import subprocess
import sys

import pytest

from nova_uniserver.sources import lockless, rasdaemon
from tests.unit.sources.polling import Host
from tests.unit.sources.ras import Ras

pytestmark = pytest.mark.usefixtures("patient")
A1 = "memory corrected DIMM_A1"
VALID, UC, BIT_44 = -(1 << 63), 1 << 61, 1 << 44
UMC = {"cpuvendor": 2, "bank_name": "Unified Memory Controller (bank=17)"}

# As rasdaemon does it: without a busy timeout, and without a second try.
WRITER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
database.execute("PRAGMA synchronous = OFF")
for n in range(int(sys.argv[2])):
    database.execute(
        "INSERT INTO mc_event (timestamp, err_count, err_type, err_msg, label) "
        "VALUES (?, 1, 'Corrected', ?, 'DIMM_A1')", [n, "x" * 900]
    )
"""
LOCKER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.execute("BEGIN EXCLUSIVE")
print(flush=True)
sys.stdin.read()
"""


def test_old_rows_are_a_baseline_and_new_ones_count_once_by_id(tmp_path, ras):
    ras.memory(5000)
    host = Host(tmp_path, "rasdaemon")
    resting = host.cursors
    assert (host.poll(), host.cursors) == ({}, resting)
    ras.memory(3, timestamp="2554-07-21 23:34:33 +0000")
    ras.memory(4, timestamp="1970-01-01 00:00:00 +0000")
    ras.memory(1, "Fatal", "DIMM_B2")
    ras.memory(2, "Deferred", "unknown memory")
    ras.memory(9, "Info")
    ras.add("disk_errors", dev="0:0")
    assert host.poll(rebooted=True) == {
        A1: 7,
        "memory uncorrected DIMM_B2": 1,
        "memory deferred": 2,
    }
    assert (host.poll(), host.faults) == ({}, "")


@pytest.mark.parametrize(
    ("table", "row", "seen"),
    [
        ("aer_event", {"err_type": "Corrected", "dev_name": "x"}, "pcie corrected x"),
        ("aer_event", {"err_type": "Uncorrected (Non-Fatal)"}, "pcie uncorrected"),
        ("extlog_event", {"severity": 2, "error_count": 977}, "memory corrected"),
        ("extlog_event", {"severity": 0, "fru_text": "A"}, "memory uncorrected A"),
        ("extlog_event", {"severity": 3}, None),
        ("memory_failure_event", {}, "memory uncorrected"),
        ("mce_record", {"status": VALID | 0x91}, "memory corrected"),
        (
            "mce_record",
            {"status": VALID | BIT_44 | 0x1091, "mcgcap": 0x109},
            "memory corrected",
        ),
        ("mce_record", {"status": VALID | UC | BIT_44 | 0x91}, "memory uncorrected"),
        ("mce_record", {"status": VALID | 5 << 38 | 0x11B, **UMC}, "memory corrected"),
        ("mce_record", {"status": VALID | UC | 0x9F}, "memory uncorrected"),
        (
            "mce_record",
            {"status": VALID | 0x135, "socketid": 1},
            "cpu corrected socket 1",
        ),
        ("mce_record", {"status": VALID | BIT_44 | 0x11B, **UMC}, "memory deferred"),
        ("mce_record", {"status": 0x91}, None),
        ("mce_record", {"status": VALID, "bank": 128}, None),
    ],
)
def test_what_a_row_means(tmp_path, ras, table, row, seen):
    host = Host(tmp_path, "rasdaemon")
    ras.add(table, **row)
    assert (host.poll(), host.faults) == ({seen: 1} if seen else {}, "")


@pytest.mark.parametrize("mcgcap", [None, 0xF000814 | 1 << 10])
def test_intels_record_stands_for_many_errors_which_edac_counts_too(
    tmp_path, ras, sysfs, mcgcap
):
    sysfs.dimm("DIMM_A1", 0)
    alone, both = Host(tmp_path, "rasdaemon"), Host(tmp_path, "edac", "rasdaemon")
    ras.add(
        "mce_record", status=-8358543469446102896, bank=13, cpuvendor=0, mcgcap=mcgcap
    )
    sysfs.dimm("DIMM_A1", 500)
    # Without an address, it first waits for the EDAC driver's row.
    assert (alone.poll(), both.poll()) == ({}, {})
    assert (alone.poll(), both.poll()) == ({"memory corrected": 500}, {A1: 500})


@pytest.mark.parametrize("vendor", [0, 2])
def test_an_error_that_came_through_the_firmware_counts_once(tmp_path, ras, vendor):
    host = Host(tmp_path, "rasdaemon")
    ras.memory()
    ras.add("mce_record", status=VALID | 0x9F, bank=255, cpuvendor=vendor, socketid=0)
    assert host.poll() == {A1: 1}


def test_an_older_version_stores_a_fatal_error_as_info(tmp_path, ras):
    host = Host(tmp_path, "rasdaemon")
    ras.memory(1, "Info", driver_detail="err_code:0x0000:0x009f socket:0")
    ras.memory(7, "Info", "DIMM_B2", driver_detail="APEI location: node:0")
    assert host.poll() == {"memory uncorrected DIMM_A1": 1}


@pytest.mark.parametrize(
    ("kind", "counts"),
    [("Multi-bit ECC", True), ("scrub uncorrected error", True), ("unknown", False)],
)
def test_the_firmwares_info_row_counts_or_is_reported(tmp_path, ras, kind, counts):
    host = Host(tmp_path, "rasdaemon")
    ras.memory(1, "Info", err_msg=kind, driver_detail="APEI location: node:0")
    assert host.poll() == ({"memory uncorrected DIMM_A1": 1} if counts else {})
    assert ("DIMM_A1" in host.faults) != counts


def test_an_old_version_stores_a_corrected_pcie_error_as_fatal(tmp_path):
    old = Ras(tmp_path / "ras.db", {"aer_event": "err_type TEXT, err_msg TEXT"})
    host = Host(tmp_path, "rasdaemon")
    old.add("aer_event", err_type="Fatal", err_msg="Bad TLP")
    old.add("aer_event", err_type="Fatal", err_msg="Flow Control Protocol")
    assert host.poll() == {"pcie corrected": 1}


def test_an_old_version_lacks_tables_and_names(tmp_path):
    old = Ras(tmp_path / "ras.db", {"aer_event": "err_type TEXT"})
    host = Host(tmp_path, "rasdaemon")
    old.add("aer_event", err_type="Corrected")
    assert host.poll() == {"pcie corrected": 1}


def test_a_write_ahead_log_is_read_too(tmp_path, ras):
    with contextlib.closing(sqlite3.connect(ras.path)) as writer:
        writer.execute("PRAGMA journal_mode = WAL")
        writer.execute("SELECT * FROM mc_event")
        host = Host(tmp_path, "rasdaemon")
        ras.memory(2)
        assert host.poll() == {A1: 2}


@pytest.mark.parametrize(
    ("row", "fault"),
    [((1, "Odd"), "id 1: err_type 'Odd' is unknown"), (("x",), "'x' is not a whole")],
)
def test_a_row_that_makes_no_sense_is_a_fault_and_stops_no_other(
    tmp_path, ras, row, fault
):
    host = Host(tmp_path, "rasdaemon")
    ras.memory(*row)
    ras.memory(2)
    assert host.poll() == {A1: 2}
    assert fault in host.faults


def corrupt(ras):
    ras.path.write_bytes(ras.path.read_bytes()[:100] + b"\xff" * 30000)


def unknown(ras):
    ras.sql("ALTER TABLE mc_event RENAME COLUMN err_type TO kind")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda ras: ras.path.rename(ras.path.with_name("away")), "does not exist"),
        (lambda ras: ras.path.write_text(""), "is empty"),
        (lambda ras: ras.path.write_text("id,label\n"), "is no SQLite database"),
        (corrupt, "is corrupt"),
        (unknown, "unknown version of rasdaemon: mc_event has no column err_type"),
    ],
)
def test_a_bad_database_stops_no_other_source_and_loses_nothing(
    tmp_path, ras, sysfs, damage, cause
):
    sysfs.card("x")
    host = Host(tmp_path, "rasdaemon", "aer")
    ras.memory(2)
    whole = ras.path.read_bytes()
    damage(ras)
    sysfs.card("x", cor=1)
    assert (host.poll(), host.blind) == ({"pcie corrected x": 1}, True)
    assert host.faults.startswith(f"rasdaemon: {ras.path}: ")
    assert cause in host.faults
    if not ras.path.exists():
        ras.path.with_name("away").rename(ras.path)
    ras.path.write_bytes(whole)
    assert host.poll() == {A1: 2}


def test_a_locked_database_says_so(tmp_path, ras, monkeypatch):
    monkeypatch.setattr(lockless, "LOCK_TIMEOUT", 0.05)
    host = Host(tmp_path, "rasdaemon")
    ras.memory(2)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOCKER, ras.path], **pipes) as locker:
        locker.stdout.readline()
        assert (host.poll(), host.blind) == ({}, True)
        assert "is locked" in host.faults
    assert host.poll() == {A1: 2}


@pytest.mark.parametrize("how", ["renamed over", "copied over", "emptied"])
def test_a_replaced_database_is_a_fault_and_no_storm(tmp_path, ras, how):
    ras.memory()
    host, other = Host(tmp_path, "rasdaemon"), Ras(tmp_path / "other.db")
    other.fill(500)
    if how == "renamed over":
        other.path.rename(ras.path)
    elif how == "copied over":
        ras.path.write_bytes(other.path.read_bytes())
    else:
        ras.sql("DELETE FROM mc_event")
    assert host.poll() == {}
    assert "has been replaced" in host.faults
    ras.memory(2)
    assert (host.poll(), host.faults) == ({A1: 2}, "")


def test_reading_never_makes_the_writer_drop_an_event(tmp_path, ras):
    host, seen, rows = Host(tmp_path, "rasdaemon"), 0, 5000
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, ras.path, str(rows)]
    ) as writer:
        while writer.poll() is None:
            seen += host.poll().get(A1, 0)
    assert writer.returncode == 0
    assert seen + host.poll().get(A1, 0) == rows


def test_a_database_that_nobody_writes_is_a_fault(tmp_path, ras):
    (daemon := tmp_path / "rasdaemon-test").symlink_to("/bin/cat")
    with subprocess.Popen([daemon], stdin=subprocess.PIPE):
        host = Host(tmp_path, "rasdaemon", rasdaemon_process=daemon.name)
        assert host.faults == ""
    ras.memory()
    assert host.poll() == {A1: 1}
    assert "no process rasdaemon-test runs" in host.faults


def test_a_backlog_is_read_in_parts(tmp_path, ras, monkeypatch):
    monkeypatch.setattr(rasdaemon, "MAX_ROWS", 4)
    host = Host(tmp_path, "rasdaemon")
    ras.fill(6)
    assert [host.poll(), host.poll(), host.poll()] == [{A1: 4}, {A1: 2}, {}]


def test_a_poll_of_a_million_rows_takes_the_steps_of_one_of_a_thousand(
    tmp_path, monkeypatch
):
    steps, connect = [], sqlite3.connect

    def counting(*args, **more):
        database = connect(*args, **more)
        database.set_progress_handler(lambda: steps.append(1), 1)
        return database

    costs = []
    for rows in (1000, 1_000_000):
        (root := tmp_path / str(rows)).mkdir()
        (ras := Ras(root / "ras.db")).fill(rows)
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            steps.clear()
            host = Host(root, "rasdaemon")
            ras.memory(2)
            assert host.poll() == {A1: 2}
        costs.append(len(steps))
    assert costs[0] == costs[1] > 0
