"""Errors keep their place from the kernel's report to the host's judgement."""

import json
import math
import struct
import time

import pytest

from nova_uniserver import conf
from nova_uniserver.compute.health import monitor, state_file
from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.sources import base, places, rasdaemon, reader
from tests.unit.sources.polling import Host

pytestmark = pytest.mark.usefixtures("patient")
DEFAULTS = conf.health.settings(conf.load())
AT, DAY = 0x12_3456_7840, 86400
VALID, MISCV, ADDRV = -(1 << 63), 1 << 59, 1 << 58
INTEL = {"status": VALID | MISCV | ADDRV | 0x91, "addr": AT, "misc": 0x86}
ZEN = {
    "status": VALID | ADDRV | 0x11B,
    "addr": 0x4000,
    "cpuvendor": 2,
    "bank": 17,
    "socketid": 0,
    "bank_name": "Unified Memory Controller (bank=17)",
}
CELL = Place("rank 1 group 2 bank 3", 0x1A, 0x20, AT)
SKX = "err_code:0x0101:0x0091 socket:0 imc:1 rank:1 bg:2 ba:3 row:0x1a col:0x20"


@pytest.mark.parametrize(
    "detail",
    [
        SKX,
        "err_code:0101:0091 socket:0 imc:1 rank:1 bg:2 ba:3 row:1a col:20",
        "err_code:0x0101:0x0091 SystemAddress:0x1234567840 ProcessorSocketId:0x0 "
        "PhysicalRankId:0x1 Row:0x1a Column:0x20 Bank:0x3 BankGroup:0x2",
        "area:DRAM err_code:0001:0091 socket:0 ha:0 channel_mask:2 rank:1 row:0x1a "
        "col:0x20 bank_addr:3 bank_group:2",
        "APEI location: rank:1 bank_group:2 bank_address:3 row:26 column:32",
    ],
    ids=["skx", "old skx", "i10nm", "sb_edac", "ghes"],
)
def test_each_driver_names_the_same_cell(detail):
    assert places.from_edac(detail, AT, 5) == CELL
    logged = f"(channel:1 slot:0 page:0x1234567 offset:0x840 grain:32 - {detail})"
    assert places.from_edac(logged) == CELL


def cper(valid, bank=3):
    fields = (valid, 0, 0, 0, bank, 0, 0x1A, 0x20, 0, 0, 0, 0, 1, 0, 0, 2)
    return struct.pack("<Q8H3Q3HB", *fields)


EDAC = {"err_count": 1, "err_type": "Corrected"}


@pytest.mark.parametrize(
    ("table", "row", "place"),
    [
        ("mc_event", {**EDAC, "address": AT, "driver_detail": SKX}, CELL),
        ("mc_event", {**EDAC, "address": AT, "grain": 6}, Place(address=AT)),
        ("mc_event", {**EDAC, "address": AT, "grain": 21}, None),
        ("mc_event", {**EDAC, "address": 0}, None),
        ("mc_event", {**EDAC, "address": "x"}, None),
        ("mce_record", INTEL, Place(address=AT)),
        ("mce_record", {**INTEL, "misc": 0x8C}, Place(address=AT - 0x840)),
        ("mce_record", {**INTEL, "misc": 0x8D}, None),
        ("mce_record", {**INTEL, "misc": 0x46}, None),
        ("mce_record", {**INTEL, "status": VALID | MISCV | 0x91}, None),
        ("mce_record", {**INTEL, "status": VALID | ADDRV | 0x91}, None),
        ("mce_record", {**ZEN, "bank": 255}, Place(address=0x4000)),
        (
            "mce_record",
            ZEN,
            Place("socket 0 controller 17 normalized address 0x4000", 0, 0),
        ),
        ("extlog_event", {"severity": 2, "address": -1, "cper_data": cper(0)}, None),
        (
            "extlog_event",
            {"severity": 2, "address": AT, "cper_data": cper(0x188300, 0x203)},
            CELL,
        ),
        (
            "extlog_event",
            {"severity": 2, "cper_data": cper(0x40340)},
            Place("bank 3", 0x2001A, 0x20),
        ),
        (
            "extlog_event",
            {"severity": 2, "cper_data": cper(0x80300, 0x203)},
            Place("group 2", 0x1A, 0x20),
        ),
        (
            "extlog_event",
            {"severity": 2, "cper_data": cper(0x100300, 0x203)},
            Place("bank 3", 0x1A, 0x20),
        ),
        ("memory_failure_event", {"pfn": "0x1234567"}, Place(address=AT - 0x840)),
        ("memory_failure_event", {"pfn": "0xffffffffffffffff"}, None),
    ],
)
def test_only_a_physical_address_is_kept(tmp_path, ras, table, row, place):
    host = Host(tmp_path, "rasdaemon")
    ras.add(table, **row)
    host.poll()
    assert ([each.place for each in host.result.errors], host.faults) == ([place], "")


class PlugIn:
    """Reports what it is given, as a BMC's log that is polled rarely does."""

    name, survives_reboot, overlaps, may_be_late = "log", True, True, True

    def __init__(self):
        self.errors = []

    def totals(self):
        return self.errors

    def read(self, cursor, now):
        errors, self.errors = self.errors, []
        return base.Reading(errors, {}, earliest=now - 600 if errors else math.inf)


def corrected(count=1, part="A1", place=None):
    return ErrorCount(Component.MEMORY, Severity.CORRECTED, count, part, place)


class Server:
    """Has EDAC, rasdaemon and a third log, and is killed before each poll."""

    def __init__(self, sysfs, ras):
        self.sysfs, self.ras, self.log, self.counted = sysfs, ras, PlugIn(), 0
        sysfs.dimm("A1", 0)
        settings = Host(sysfs.root, "edac", "rasdaemon").settings
        self.sources = [*reader.linux_sources(settings), self.log]
        self.cursors, self.now = {}, 0
        self.health = judgement.start(None, 0, DEFAULTS)
        self.poll()

    def poll(self, seconds=10):
        self.now += seconds
        fresh = reader.Reader(self.sources, self.cursors, rebooted=False, timeout=60)
        result = fresh.read(self.now)
        self.cursors = json.loads(json.dumps(result.cursors))
        self.health = monitor.judge(self.health, result, self.now, DEFAULTS)
        return list(result.errors)

    def edac(self, count):
        self.counted += count
        self.sysfs.dimm("A1", self.counted)

    def mc_event(self, count, address=AT):
        self.ras.memory(count, label="A1", address=address, driver_detail=SKX)

    def untranslated(self, count):
        self.ras.memory(count, label="A1", address=0)

    def intel(self, count):
        self.ras.add("mce_record", **INTEL | {"status": INTEL["status"] | count << 38})

    def zen(self, count):
        self.ras.add("mce_record", **ZEN)

    def bmc(self, count):
        self.log.errors.append(corrected(1, "DIMM 1"))


@pytest.fixture
def server(sysfs, ras):
    return Server(sysfs, ras)


@pytest.mark.parametrize(
    ("polls", "count"),
    [
        ("edac, intel mc_event, bmc", 1),
        ("edac, intel, mc_event, bmc", 40),
        ("intel mc_event, edac, bmc", 40),
        ("bmc, edac, intel mc_event", 40),
        ("edac zen, mc_event, bmc", 1),
        ("edac, zen untranslated, bmc", 1),
    ],
)
def test_a_stuck_cell_is_one_cell_whichever_source_is_first(server, polls, count):
    seen = []
    for _ in range(12):
        for poll in polls.split(", "):
            if poll == "bmc":
                seen += server.poll(100) + server.poll(300)
            for source in poll.split():
                getattr(server, source)(count)
            seen += server.poll()
        seen += server.poll(DAY / 50)
    assert sum(each.count for each in seen) == 12 * count
    assert all(each.place for each in seen)
    (cell,) = server.health.faults.cells
    assert (cell.errors, server.health.state) == (12 * count, State.RELIABLE)
    # Nothing waits, and no repeat has left a count that could add up during months.
    assert set(server.cursors) <= {"edac", "rasdaemon", "log", "(echoes)"}
    assert len(server.health.histories[Component.MEMORY].samples) <= 1


def test_sixty_cells_drain_although_edac_sees_each_first(server):
    for cell in range(60):
        server.edac(1)
        server.poll(170)
        server.mc_event(1, AT + cell * 2**20)
        server.poll()
    assert (server.health.state, server.health.part) == (State.UNRELIABLE, "A1")


def test_a_machine_check_takes_the_name_that_edac_knows(server):
    server.edac(3)
    assert server.poll() == []
    server.intel(2)
    assert server.poll() == [corrected(2, place=Place(address=AT))]
    assert server.poll(60) == [corrected(1)]


def test_an_uncorrected_error_never_waits(server):
    server.sysfs.dimm("A1", 0, ue=1)
    server.poll()
    assert server.health.state is State.UNRELIABLE


def test_nothing_waits_for_a_rasdaemon_that_fails(server):
    server.edac(3)
    assert server.poll() == []
    server.ras.path.unlink()
    assert server.poll() == [corrected(3)]


def test_a_reset_forgets_what_waits(server):
    service = reader.Reader(server.sources, server.cursors, rebooted=False, timeout=60)
    server.edac(3)
    service.read(20)
    service.reset_baselines()
    assert service.read(200).errors == ()


def test_a_quiet_source_does_not_end_the_poll_before_rasdaemon(server, monkeypatch):
    monkeypatch.setattr(reader, "GRACE", 0)
    server.ras.fill(rasdaemon.PLACED_ROWS)
    server.poll()
    assert server.health.state is State.UNRELIABLE


def test_a_storm_does_not_wait_for_rasdaemon(server):
    server.edac(100_000)
    server.poll()
    assert server.health.state is State.UNRELIABLE


def test_a_storm_is_counted_whole_and_leaves_a_small_state_file(server, tmp_path):
    counted = 0
    for _ in range(3):
        server.ras.fill(100_000)
        server.edac(100_000)
        errors = server.poll()
        counted += sum(each.count for each in errors)
        assert len(errors) <= base.MAX_PLACES + 1
        assert server.health.state is State.UNRELIABLE
    assert counted == server.cursors["rasdaemon"]["places"]["mc_event"][0] == 300_000
    assert len(server.health.faults.cells) == base.MAX_PLACES
    record = state_file.StateRecord("boot", False, server.health, server.cursors)
    state_file.save(path := tmp_path / "state.json", record)
    assert path.stat().st_size < 128 * 1024


def test_an_uncorrected_error_amid_a_storm_counts(server):
    server.ras.fill(3 * rasdaemon.PLACED_ROWS)
    server.ras.memory(1, "Uncorrected")
    assert sum(each.count for each in server.poll()) == rasdaemon.PLACED_ROWS
    assert server.health.state is State.UNRELIABLE
    assert Severity.UNCORRECTED in {each.severity for each in server.poll()}


@pytest.mark.parametrize(
    "place", ["0x1000", Place(address="0x1000"), Place(row=-1), Place(column=2**64)]
)
def test_a_plug_ins_bad_place_is_a_fault(place):
    (source := PlugIn()).errors = [corrected(place=place)]
    result = reader.Reader([source], {}, rebooted=False, timeout=60).read(0)
    assert (result.errors, len(result.faults)) == ((), 1)


def test_a_plug_ins_zero_is_no_address_and_totals_have_no_places():
    (source := PlugIn()).errors = [corrected(place=Place(address=n)) for n in (0, AT)]
    assert reader.totals([source]) == ([("log", corrected(2))], {})
    result = reader.Reader([source], {}, rebooted=False, timeout=60).read(0)
    assert {each.place.address for each in result.errors} == {None, AT}


def test_the_history_has_each_error_once_with_its_date(server):
    def date(seconds):
        return time.strftime("%Y-%m-%d %H:%M:%S +0000", time.gmtime(seconds))

    first, ras = 1_700_000_000, server.ras
    for when in (first, first + DAY):
        ras.add("mce_record", date(when), **INTEL)
        ras.memory(label="A1", address=AT, driver_detail=SKX, timestamp=date(when + 1))
    ras.memory(4, label="A1", timestamp="2554-07-21 23:34:33 +0000")
    assert server.sources[1].history() == [
        (None, corrected(4)),
        (first, corrected(place=CELL)),
        (first + DAY, corrected(place=CELL)),
    ]
