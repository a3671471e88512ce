"""What becomes of a suspect DIMM, from udev's database to the list of parts."""

import dataclasses
import json

import pytest

from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compute.health import monitor, startup
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import ErrorCount, Place, Severity
from nova_uniserver.policy.health import judgement, parts
from nova_uniserver.policy.health.suspects import Suspect
from nova_uniserver.policy.scheduling.placement import HostStatus
from nova_uniserver.sources import dimms, reader
from nova_uniserver.status import parts as listed
from tests.unit.compute.test_monitor import (
    DAY,
    MEMORY,
    RECORD,
    RELIABLE,
    SETTINGS,
    START,
    UNRELIABLE,
    uncorrected,
)

BAD, GOOD, OTHER, NEW = "3A7C01F2", "3A7C0B19", "3A7C0C55", "41D09E6B"
FITTED = {"A1": BAD, "A2": GOOD, "B1": OTHER}
RULES = dataclasses.replace(SETTINGS, max_pages=10)


class Host:
    name, rack, alive = "a", None, True

    def __init__(self, root, slots=FITTED, health=None):
        self.settings = SourceSettings(("auto",), root / "sys", 5)
        self.path = root / "run/udev/data/+dmi:id"
        self.path.parent.mkdir(parents=True)
        self.now, self.cursors, self.reports = START, {}, ()
        self.health = health or judgement.start(None, START, RULES)
        self.boot(slots)

    def boot(self, slots):
        """Take the serial numbers by "bank/locator". None is an empty slot."""
        lines = ["I:2184310", "E:MEMORY_ARRAY_EC_TYPE=Multi-bit ECC"]
        for number, (slot, serial) in enumerate(slots.items()):
            bank, _, locator = slot.rpartition("/")
            own = [
                "SIZE=34359738368" if serial else "PRESENT=0",
                f"LOCATOR={locator}",
                f"BANK_LOCATOR={bank or 'Not Specified'}",
                f"SERIAL_NUMBER={serial or 'NO DIMM'}",
            ]
            lines += [f"E:MEMORY_DEVICE_{number}_{each}" for each in own]
        self.path.write_text("\n".join([*lines, "V:1", ""]))
        source = dimms.DimmSource(self.settings)
        self.reader = reader.Reader([source], self.cursors, rebooted=True, timeout=5)
        return self.poll()

    def poll(self, *errors, after=10):
        self.now += after
        found = self.reader.read(self.now, wait_for_all=True)
        self.cursors, found = found.cursors, dataclasses.replace(found, errors=errors)
        self.health = monitor.judge(self.health, found, self.now, RULES)
        self.reports = parts.follow(
            self.reports, self.health, errors, (), self.now, RULES, found.serials
        )
        text = host_summary.attach(None, HostSummary(HostStatus(), parts=self.reports))
        self.summary = host_summary.read(json.loads(text))
        return found

    @property
    def rows(self):
        return [(r.part, r.status, r.serial) for r in listed.of_host(self)]


@pytest.fixture
def host(tmp_path):
    found = Host(tmp_path)
    found.poll(uncorrected(part="A1"))
    return found


def test_a_part_is_listed_from_its_error_until_it_is_replaced(host):
    since = host.now
    assert host.rows == [("A1", "failing", BAD)]
    host.poll(after=8 * DAY)
    assert (host.health.state, host.rows) == (RELIABLE, [("A1", "suspect", BAD)])
    (row,) = listed.of_host(host)
    assert (row.evidence, row.since) == (("uncorrected errors: 1",), since)
    host.boot(FITTED | {"A2": NEW})
    assert host.rows == [("A1", "suspect", BAD)]
    host.boot(FITTED | {"A1": None})
    assert host.rows == [("A1", "suspect", BAD)]
    host.boot(FITTED | {"A1": NEW})
    assert host.rows == []


@pytest.mark.parametrize(
    ("slot", "name"),
    [
        ("A1", "DIMM_A1"),
        ("A1", "DIMM.Socket.A1"),
        ("NODE 1/DIMM_A1", "NODE 1 DIMM_A1"),
        ("P0_Node0_Channel0_Dimm0/P1-DIMMA1", "P0_Node0_Channel0_Dimm0 P1-DIMM"),
        ("P0_Node0_Channel0_Dimm0/P1-DIMMA1", "DIMMA1(CPU1)"),
        ("PROC 1 DIMM 3", "Processor 1, DIMM 3"),
    ],
)
def test_a_replacement_ends_the_probation_under_any_name(tmp_path, slot, name):
    host = Host(tmp_path, {slot: BAD, "Z9": GOOD})
    host.poll(uncorrected(part=name))
    host.boot({slot: NEW, "Z9": GOOD})
    assert (host.health.state, host.rows) == (RELIABLE, [])
    assert not host.poll().replaced


@pytest.mark.parametrize("name", ["DIMM 0", "CPU_SrcID#0_MC#0_Chan#0_DIMM#0", ""])
def test_a_name_that_fits_no_single_slot_stays_suspect(tmp_path, name):
    host = Host(tmp_path, {"CHANNEL A/DIMM 0": BAD, "CHANNEL B/DIMM 0": GOOD})
    host.poll(uncorrected(part=name))
    host.boot({"CHANNEL A/DIMM 0": NEW, "CHANNEL B/DIMM 0": GOOD})
    assert host.rows == [(name or None, "failing", None)]


PLACEHOLDERS = [
    "00000000",
    "FFFFFFFF",
    "0x00000000",
    "12345678",
    "00000001",
    "Unknown",
    "SerNum0",
]


@pytest.mark.parametrize(
    "slots",
    [
        *(FITTED | {"A1": each} for each in PLACEHOLDERS),
        FITTED | {"A1": BAD.lower()},
        FITTED | {"A1": GOOD},
        FITTED | {"A1": NEW, "B2": "Unknown"},
        {slot: f"80CE0119{serial}" for slot, serial in FITTED.items()},
        {},
    ],
)
def test_a_doubtful_table_clears_nothing(host, slots):
    host.boot(slots)
    assert host.health.state is UNRELIABLE
    assert [(e.part, e.serial) for e in host.health.suspect_parts] == [("A1", BAD)]


def test_a_dimm_that_is_moved_takes_its_suspicion_along(host):
    host.boot(FITTED | {"A1": OTHER, "B1": BAD})
    host.boot(FITTED | {"A1": NEW, "B1": BAD})
    assert (host.health.state, host.rows) == (UNRELIABLE, [("B1", "failing", BAD)])
    host.boot(FITTED | {"A1": NEW, "B1": OTHER})
    assert (host.health.state, host.rows) == (RELIABLE, [])


def test_a_suspect_that_takes_the_slot_of_a_removed_dimm_is_not_cleared(host):
    host.boot(FITTED | {"A1": NEW, "B1": BAD})
    assert host.rows == [("B1", "failing", BAD)]


def test_the_source_watches_nothing_and_reads_its_table_once(tmp_path):
    host = Host(tmp_path)
    host.path.unlink()
    found = host.poll()
    assert (found.blind, found.faults, found.serials["A1"]) == (True, (), BAD)


def test_a_machine_without_the_table_has_no_fault(tmp_path):
    assert Host(tmp_path, {}).poll().faults == ()


def test_retired_pages_are_watched_without_a_publication_for_each(tmp_path):
    def error(address):
        return ErrorCount(MEMORY, Severity.CORRECTED, 2, "A2", Place(address=address))

    host = Host(tmp_path)
    host.poll(error(0x1000))
    first = host.reports
    host.poll(error(0x9000))
    assert (host.reports, host.rows) == (first, [("A2", "watch", GOOD)])
    assert listed.of_host(host)[0].evidence == ("retired pages: 2",)


def test_a_named_suspect_in_a_file_of_the_first_release_can_be_replaced(tmp_path):
    reason = "it had an uncorrected error (memory 'DIMM_A1')"
    saved = dataclasses.replace(RECORD.health, reason=reason, part="DIMM_A1")
    past = startup.PreviousRun(dataclasses.replace(RECORD, health=saved))
    host = Host(tmp_path, health=startup.first_record(past, "2", START, RULES).health)
    host.poll(after=8 * DAY)
    assert host.health.suspect_parts == (
        Suspect(MEMORY, "DIMM_A1", saved.since, 1, BAD),
    )
    assert host.rows == [("DIMM_A1", "suspect", BAD)]
    host.boot(FITTED | {"A1": NEW})
    assert host.rows == []


@pytest.mark.parametrize("deleted", [False, True])
def test_a_suspect_outlasts_a_lost_state_file_but_not_a_deleted_one(host, deleted):
    host.poll(after=8 * DAY)
    past = startup.PreviousRun(deleted=deleted, published=host.summary)
    found = startup.first_record(past, "2", host.now, RULES).health.suspect_parts
    assert found == (() if deleted else host.health.suspect_parts)
