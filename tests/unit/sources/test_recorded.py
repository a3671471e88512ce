"""The sources read what a real kernel and rasdaemon have written in tests/kernel."""

import contextlib
import shutil
import sqlite3

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.sources.bmc import sel
from nova_uniserver.sources.bmc.entries import dated_errors
from nova_uniserver.sources.rasdaemon import RasdaemonSource
from tests.unit.sources.polling import Host
from tests.unit.sources.ras import RECORDED
from tests.unit.sources.sysfs import CASES


def test_rasdaemons_rows_have_their_dates_and_places(tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "ras.db")) as database:
        database.executescript(RECORDED)
    history = RasdaemonSource(SourceSettings((), tmp_path, 1, path)).history()
    assert all(each.time for each in history)
    found = {
        (e.component, e.severity, e.count, e.part or e.place.address)
        for _, e in history
    }
    assert found >= {
        ("memory", "corrected", 1, 0x5000040),
        ("pcie", "corrected", 1, "0000:00:02.0"),
        ("pcie", "uncorrected", 1, "0000:01:00.0"),
    }
    assert [each[:2] for each in found].count(("memory", "uncorrected")) == 1


def test_the_kernels_aer_files_count_each_report_once(tmp_path, sysfs):
    card, host = sysfs.card("x"), Host(tmp_path, "aer")
    for file in CASES.glob("aer_dev_*"):
        shutil.copy(file, card)
    assert host.poll() == {"pcie corrected x": 1, "pcie uncorrected x": 1}


def test_ipmitools_list_has_both_severities():
    entries = sel.parse((CASES / "ipmitool-sel-elist.txt").read_text())
    found = [(e.component, e.severity, e.count) for _, e in dated_errors(entries)]
    assert found == [("memory", "corrected", 1), ("memory", "uncorrected", 1)]
