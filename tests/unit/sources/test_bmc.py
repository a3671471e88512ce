"""The BMC source: its decoders, a log that moves, and Redfish over real TLS."""

import base64
import contextlib
import dataclasses
import http.server
import json
import logging
import ssl
import subprocess
import threading
import time

import pytest

from nova_uniserver import conf
from nova_uniserver.checks import error_history
from nova_uniserver.compute.health.monitor import judge
from nova_uniserver.conf import health, sources
from nova_uniserver.conf.bmc import BmcSettings, RedfishSettings
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.policy.health import judgement
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.sources.base import Reading, SourceError
from nova_uniserver.sources.bmc import log_entries, redfish_client, sel, source
from nova_uniserver.sources.bmc.log import MAX_ENTRIES
from nova_uniserver.sources.bmc.source import BmcSource
from nova_uniserver.sources.reader import Reader, linux_sources

T = 1_700_000_000
CE = "Memory #0x08 | Correctable ECC (@DIMMA1(CPU1)) | Asserted"
UE = "Memory #0x02 | Uncorrectable ECC (UnCorrectable ECC |  DIMMD7) | Asserted"
LIMIT = "Memory DIMM 3 | Correctable ECC logging limit reached | Asserted"
CLEARED = "Event Logging Disabled SEL | Log area reset/cleared | Asserted"


@pytest.mark.parametrize(
    ("text", "event", "part"),
    [
        (CE, "memory_corrected", "DIMMA1(CPU1)"),
        (UE, "memory_uncorrected", "DIMMD7"),
        (LIMIT, "logging_limit", "DIMM 3"),
        (CLEARED, None, ""),
        (
            "Memory #0x88 | Correctable ECC (CPU0_G1) | Asserted",
            "memory_corrected",
            "CPU0_G1",
        ),
        (
            "Memory #0x87 | Correctable ECC () | Asserted",
            "memory_corrected",
            "Memory #0x87",
        ),
        (
            "Memory | Correctable ECC | Asserted | CPU 1 DIMM 2",
            "memory_corrected",
            "CPU 1 DIMM 2",
        ),
        ("Memory DIMM 1 | Presence Detected | Asserted", None, ""),
        ("Memory ECC Corr Err | Presence Detected | Asserted", None, ""),
        ("Processor CPU 2 | IERR | Asserted", "cpu_uncorrected", "CPU 2"),
        ("Processor CATERR | State Deasserted | Asserted", None, ""),
        (
            "Processor P1 | Correctable machine check error | Asserted",
            "cpu_corrected",
            "Processor P1",
        ),
        (
            "Critical Interrupt #0x04 | PCI SERR (Slot 3) | Asserted",
            "pcie_uncorrected",
            "Slot 3",
        ),
        (
            "Critical Interrupt | Bus Correctable error | Asserted",
            "pcie_corrected",
            "Critical Interrupt",
        ),
        ("Critical Interrupt | Fatal NMI | Asserted", "nmi", "Critical Interrupt"),
        ("Watchdog2 | Hard reset | Asserted", "watchdog", "Watchdog2"),
        ("Power Unit | AC lost | Asserted", "power_lost", "Power Unit"),
        ("Processor | Thermal Trip | Asserted", "thermal_trip", "Processor"),
        (
            "OS Critical Stop | Run-time critical stop | Asserted",
            "os_stop",
            "OS Critical Stop",
        ),
        ("OS Critical Stop | OS graceful shutdown | Asserted", None, ""),
    ],
)
def test_an_ipmi_entry_gives_its_event_and_part(text, event, part):
    (entry,) = sel.parse(f"  3a | 06/14/2023 | 10:01:17 | {text}\r\n")
    assert (entry.event, entry.part, entry.place) == (event, part, None)


@pytest.mark.parametrize(
    ("stamp", "expected"),
    [
        ("11/14/2023 | 22:13:20", T),
        ("11/14/23 | 22:13:20 UTC", T),
        ("11/14/2023 | 10:13:20 PM UTC", T),
        ("14.11.2023 | 22:13:20 UTC", T),
        ("15/11/23 | 01:13:20 +03", T),
        (" Pre-Init  |0000000123", None),
        ("01/01/1970 | 00:00:09", None),
        ("Unspecified | Unspecified", None),
    ],
)
def test_each_release_and_locale_gives_the_same_time(stamp, expected):
    assert [each.time for each in sel.dated_errors(f"1 | {stamp} | {CE}")] == [expected]


@pytest.mark.parametrize(
    ("message", "event", "part"),
    [
        (
            "Correctable memory error rate exceeded for DIMM_B10.",
            "memory_threshold",
            "DIMM_B10",
        ),
        (
            "Multi-bit memory errors detected on a memory device at "
            "location(s) DIMM_A1.",
            "memory_uncorrected",
            "DIMM_A1",
        ),
        (
            "Correctable memory error logging disabled for a memory device "
            "at location DIMM_A1.",
            "logging_limit",
            "DIMM_A1",
        ),
        (
            "Corrected Memory Error threshold exceeded (Processor 1, Memory Module 3)",
            "memory_threshold",
            "Processor 1, Memory Module 3",
        ),
        (
            "An uncorrectable memory error was detected in DIMM slot 4 on rank 1.",
            "memory_uncorrected",
            "DIMM slot 4",
        ),
        (
            "Memory ECC correctable error. Socket=0 Channel=B DIMM=1 Rank=2.",
            "memory_corrected",
            "Socket=0 Channel=B DIMM=1",
        ),
        (
            "PCIe Correctable Bad TLP. Bus=3 Device=0 Function=1.",
            "pcie_corrected",
            "Bus=3 Device=0 Function=1",
        ),
        (
            "PCIe Correctable Advisory Non-fatal Error. Bus=3 Device=0 Function=1.",
            None,
            "",
        ),
        ("Power supply redundancy is lost.", "power_not_redundant", ""),
        ("The power supplies are redundant.", "power_redundant", ""),
        ("The PERC1 battery is low.", None, ""),
    ],
)
def test_a_vendors_message_gives_its_event_and_part(message, event, part):
    (entry,) = log_entries.parse({"Members": [{"Id": "1", "Message": message}]})
    assert (entry.event, entry.part) == (event, part)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (
            "rank 1 bank 2 row 0x10 column 8 physical address 0x1000",
            Place("rank 1 bank 2", 16, 8, 4096),
        ),
        ("Row Address 0x1a2b, Column Address 0x3f0", Place("", 0x1A2B, 0x3F0)),
        ("System Address 0x00000001'23456780", Place(address=0x1_2345_6780)),
        ("channel address 0x12345000", None),
        ("address 0x12345000", None),
        ("physical address 12345000", None),
        ("physical address 0xffffffffffffffff", None),
    ],
)
def test_a_message_gives_its_place_and_only_a_physical_address(text, place):
    message = {"Message": f"Correctable ECC on DIMM_A1 {text}"}
    ((_, error),) = log_entries.dated_errors(message)
    assert error.place == place


def test_a_deassertion_is_no_error():
    assert not sel.dated_errors(f"1 | a | b | {UE.replace('Asserted', 'Deasserted')}")
    member = {"Message": "Uncorrectable ECC", "EntryCode": [{"Member": "Deassert"}]}
    assert not log_entries.dated_errors(member)


class Host:
    """Polls a program that prints what ipmitool would print for the given log."""

    def __init__(self, root):
        self.root, self.now, self.cursors = root, float(T), {}
        script = f'echo "$2" >> {root}/calls; cat {root}/"$2"'
        self.bmc = BmcSettings(300, ("sh", "-c", script, "ipmitool"))
        self.others = []
        self.show([])
        self.start()

    def start(self, *, rebooted=False):
        if rebooted or not self.cursors:
            source.BOOT_ID.write_text(str(self.now))
        self.source = BmcSource(SourceSettings(("auto",), self.root, 60, bmc=self.bmc))
        kept = json.loads(json.dumps(self.cursors))
        every = [self.source, *self.others]
        self.reader = Reader(every, kept, rebooted=rebooted, timeout=60)

    def show(self, log, *, free=1024, size=None):
        lines = []
        for id, when, text in log:
            stamp = time.strftime("%m/%d/%y | %H:%M:%S UTC", time.gmtime(when))
            lines.append(f"{id:4x} | {stamp if when else 'Pre-Init |0012'} | {text}\n")
        (self.root / "elist").write_text("".join(lines))
        (self.root / "info").write_text(
            f"Entries          : {size or len(log)}\nFree Space       : {free} bytes\n"
            f"Last Add Time    : {hash(tuple(log))}\n"
        )

    def poll(self, log=None, *, after=3600, **status):
        if log is not None:
            self.show(log, **status)
        self.now += after
        result = self.reader.read(self.now, wait_for_all=True)
        self.cursors = result.cursors
        return result

    def count(self, log=None, **more):
        return sum(each.count for each in self.poll(log, **more).errors)

    def calls(self):
        return (self.root / "calls").read_text().split()


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BOOT_ID", tmp_path / "boot_id")
    return Host(tmp_path)


def errors(ids, first=T):
    return [(id, first + 7 * n, CE) for n, id in enumerate(ids)]


OLD = errors(range(1, 6))


@pytest.mark.parametrize(
    ("log", "new"),
    [
        pytest.param(OLD, 0, id="unchanged"),
        pytest.param([*OLD, (6, OLD[-1][1], CE)], 1, id="same second"),
        pytest.param([*OLD, (6, T - 10**8, CE)], 1, id="clock set back"),
        pytest.param([*OLD, (6, 0, CE), (7, 0, CE)], 2, id="pre-init"),
        pytest.param(errors(range(1, 6), T + 100), 5, id="cleared and refilled"),
        pytest.param([*OLD[2:], *errors([1, 2], T + 100)], 2, id="ids wrap"),
        pytest.param(errors(range(1, 6), T + 14), 2, id="renumbered"),
        pytest.param(OLD[:2], 0, id="newest deleted"),
        pytest.param(errors(range(1, 7), T + 3600), 1, id="zone changed"),
    ],
)
def test_each_new_error_counts_once(host, log, new):
    assert host.count(OLD) == 0
    assert host.count(log) == new
    host.start(rebooted=True)
    assert host.count() == 0


def test_a_log_that_vanishes_and_returns_is_not_new(host):
    host.poll(log := [*OLD, (6, 0, CE)])
    assert [host.count([]), host.count(log)] == [0, 0]


def test_an_old_entry_that_is_understood_only_now_is_not_new(host):
    def log(sensor):
        return [(1, T, f"{sensor} | State Asserted | Asserted"), (2, T + 9, CLEARED)]

    host.poll(log("Processor #0x68"))
    result = host.poll([*log("Processor CATERR"), (3, T + 99, CE)])
    assert [each.severity for each in result.errors] == [Severity.CORRECTED]
    assert not result.crash_causes


def test_the_longest_log_leaves_room_in_the_state_file(host):
    host.poll(errors(range(1, MAX_ENTRIES + 1)))
    assert host.count(log := errors(range(1, MAX_ENTRIES + 1), T + 21)) == 3
    assert [host.count([]), host.count(log)] == [0, 0]
    assert len(json.dumps(host.cursors)) < 82 * 1024


def test_a_listing_that_is_cut_short_is_no_baseline(host):
    host.poll(OLD[:2], size=5)
    assert host.count(OLD, after=10**6) == 0


def test_a_quiet_log_is_listed_once_and_keeps_its_cursor(host):
    first = host.poll(OLD).cursors
    assert host.poll(after=10).cursors == host.poll().cursors == first
    assert host.calls() == ["info", "elist", "info"]


def test_what_was_logged_while_the_host_was_down_explains_the_crash(host):
    host.poll(OLD)
    host.start(rebooted=True)
    result = host.poll([*OLD, (6, 0, UE), (7, 0, "Watchdog2 | Hard reset | Asserted")])
    assert result.errors == (
        ErrorCount(Component.MEMORY, Severity.UNCORRECTED, 1, "DIMMD7"),
    )
    assert ["DIMMD7" in each for each in result.crash_causes] == [True, False]
    assert not host.poll(after=10).crash_causes
    assert len(host.source.history()) == 6


def test_memory_is_watched_only_on_evidence(host):
    assert host.poll([(1, T, UE)]).blind
    assert not host.poll([(2, T, CE)]).blind
    assert not host.poll([(1, T, CLEARED)]).blind


def test_the_logging_limit_is_neither_healthy_nor_watched_until_a_reboot(host):
    host.poll(OLD)
    result = host.poll([*OLD, (6, T, LIMIT)])
    assert [(c.code, c.failing) for c in result.conditions] == [("logging_limit", True)]
    assert result.blind
    assert host.poll([]).blind
    host.start(rebooted=True)
    assert not host.poll().conditions


def test_a_limit_from_an_earlier_boot_does_not_hold(host):
    result = host.poll([(1, 10**9, LIMIT)])
    assert not result.conditions
    assert not result.blind


@pytest.mark.parametrize(("later", "holds"), [(0, True), (10**9, False)])
def test_an_undated_limit_holds_unless_a_reboot_has_followed(host, later, holds):
    result = host.poll([(1, 10**9, CE), (2, 0, LIMIT), (3, later, CE)])
    assert (result.blind, bool(result.conditions)) == (holds, holds)
    assert not any(each.failing for each in result.conditions)


def test_a_full_log_is_blind_until_it_is_seen_to_overwrite(host):
    result = host.poll(OLD, free=0)
    assert result.blind
    assert result.faults
    result = host.poll([*OLD[1:], (6, T + 99, CE)], free=0)
    assert not result.blind
    assert not result.faults


@pytest.mark.parametrize(
    ("sensor", "text", "failing"),
    [
        ("Power Supply PS Redundancy", "Redundancy Lost", False),
        ("Fan Fan Redundancy", "Redundancy Degraded", False),
        ("Fan Fan Redundancy", "Non-Redundant: Insufficient Resources", True),
    ],
)
def test_lost_redundancy_lasts_until_it_is_regained(host, sensor, text, failing):
    host.poll()
    lost = host.poll([(1, T, f"{sensor} | {text} | Asserted")]).conditions
    assert [(each.part, each.failing) for each in lost] == [(sensor, failing)]
    host.start(rebooted=True)
    assert host.poll([]).conditions == lost
    regained = (1, T + 60, f"{sensor} | Fully Redundant | Asserted")
    assert not host.poll([regained]).conditions


def test_a_guests_card_cannot_drain_the_host(host):
    (host.root / "bus/pci/drivers/vfio-pci/0000:3b:00.0").mkdir(parents=True)
    host.poll()
    result = host.poll([(1, T, "Critical Interrupt | Bus Fatal Error | Asserted")])
    assert not result.errors
    assert [each.failing for each in result.conditions] == [False]


class Kernel:
    name, survives_reboot, overlaps = "kernel", False, True
    pending = ()

    def read(self, cursor, now):
        found, self.pending = self.pending, ()
        return Reading(found, {})


def test_an_error_that_the_kernel_saw_minutes_ago_counts_once(host):
    host.others = [kernel := Kernel()]
    host.start()
    host.poll()
    kernel.pending = [ErrorCount(Component.MEMORY, Severity.CORRECTED, 2)]
    assert [host.count(after=10), host.count(after=100)] == [2, 0]
    assert host.count([(1, 10**9, CE)]) == 0
    # The BMC never logged the second, which must not hide a later one.
    assert host.count([(1, 10**9, CE), (2, 10**9, CE)]) == 1


@pytest.mark.parametrize(
    ("placed", "state"), [(0, State.UNRELIABLE), (50, State.RELIABLE)]
)
def test_the_limit_drains_unless_a_stuck_cell_explains_it(host, placed, state):
    host.others = [kernel := Kernel()]
    host.start()
    host.poll()
    rules = health.settings(conf.load())
    cell = Place(address=0x1234000)
    kernel.pending = [
        ErrorCount(Component.MEMORY, Severity.CORRECTED, placed, "", cell)
    ]
    found = judgement.start(None, host.now, rules)
    for log in ([], [*OLD, (6, T, LIMIT)]):
        found = judge(found, host.poll(log, after=200), host.now, rules)
    assert found.state is state


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("order", ["edac ras bmc", "bmc edac ras"])
def test_a_stuck_cell_in_three_sources_counts_once_and_never_drains(
    host, sysfs, ras, order
):
    sysfs.dimm("A1", 0)
    kernel = SourceSettings(("edac", "rasdaemon"), sysfs.root, 60, ras.path)
    host.others = linux_sources(kernel)
    host.start()
    host.poll()
    rules, log, counted = health.settings(conf.load()), [], 0
    found = judgement.start(None, host.now, rules)
    for n in range(1, 26):
        host.now += 86400 / 50 - 430
        if n % 10 == 0:
            host.start()
        for step in [*order.split(), "late"]:
            if step == "edac":
                sysfs.dimm("A1", n)
            elif step == "ras":
                ras.memory(label="A1", address=0x1234000)
            elif step == "bmc":
                log.append((n, host.now + 7200, LIMIT if n == 25 else CE))
                host.show(log)
            result = host.poll(after=400 if step == "late" else 10)
            counted += sum(each.count for each in result.errors)
            found = judge(found, result, host.now, rules)
            assert found.state is State.RELIABLE
    assert [counted] == [each.errors for each in found.faults.cells] == [25]


@pytest.mark.parametrize("offset", [0, 300, -8 * 3600, 14 * 3600])
def test_assess_counts_an_error_once_although_the_bmcs_clock_is_off(host, ras, offset):
    times = [T + 1728 * n for n in range(60)]
    for each in times:
        date = time.strftime("%Y-%m-%d %H:%M:%S +0000", time.gmtime(each))
        ras.memory(label="A1", address=0x1234000, timestamp=date)
    only_here = (99, T - 10**6, CE)
    host.show([only_here, *((n, t + offset, CE) for n, t in enumerate(times))])
    kernel = linux_sources(SourceSettings(("rasdaemon",), host.root, 60, ras.path))
    history = error_history.read([host.source, *kernel], T + 10**6)
    assert [each.error.part for each in history.dated] == ["DIMMA1(CPU1)", *["A1"] * 60]


def test_a_host_that_may_not_run_ipmitool_has_no_fault_and_asks_rarely(host):
    (host.root / "info").unlink()
    assert not any(host.poll(after=300).faults for _ in range(20))
    assert len(host.calls()) == 5


SERVICE = "/redfish/v1/Systems/1/LogServices/SEL"
ENTRIES = f"{SERVICE}/Entries"


@pytest.fixture
def bmc(host):
    """Serve a Redfish log on loopback. A string among the pages is a redirect."""
    pem = host.root / "bmc.pem"
    command = (
        "openssl req -x509 -nodes -subj /CN=bmc -addext subjectAltName=IP:127.0.0.1 "
        f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout {pem} -out {pem}"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    pages = {SERVICE: {"Entries": {"@odata.id": ENTRIES}}, ENTRIES: {"Members": []}}
    login = "Basic " + base64.b64encode("reader:sécret".encode()).decode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages[self.path]
            status = 308 if isinstance(page, str) else 200
            self.send_response(
                status if self.headers["Authorization"] == login else 401
            )
            if isinstance(page, str):
                self.send_header("Location", page)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(json.dumps(page).encode())

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"https://127.0.0.1:{server.server_port}{SERVICE}"
        host.bmc = BmcSettings(
            redfish=RedfishSettings(url, "reader", "sécret", str(pem))
        )
        host.start()
        yield pages
        server.shutdown()


def member(id, **more):
    created = f"2023-11-14T22:13:{id:02}-06:00"
    return {"Id": str(id), "Created": created, "Message": "Correctable ECC"} | more


def test_redfish_follows_pages_redirects_and_links(host, bmc):
    assert not host.poll().faults
    bmc[ENTRIES] = "/first"
    bmc["/first"] = {
        "Members": [member(3), member(2)],
        "Members@odata.nextLink": "/p?2",
    }
    bmc["/p?2"] = {"Members": [member(2), {"@odata.id": "/1"}]}
    bmc["/1"] = member(1)
    assert [host.count(), host.count()] == [3, 0]


def test_an_entry_that_counts_its_repeats_gives_only_the_new_ones(host, bmc):
    bmc[ENTRIES] = {"Members": [member(1, Oem={"Hpe": {"Count": 2}})]}
    host.poll()
    bmc[ENTRIES] = {"Members": [member(1, Oem={"Hpe": {"Count": 5}})]}
    assert host.count() == 3


def test_a_new_entry_counts_although_its_id_and_time_sort_it_first(host, bmc):
    bmc[ENTRIES] = {"Members": [member(5), member(6)]}
    host.poll()
    bmc[ENTRIES]["Members"].append(member(1))
    assert host.count() == 1


def test_an_entry_that_is_marked_as_repaired_ends_its_condition(host, bmc):
    host.poll()
    for repaired in (False, True):
        lost = {
            "Message": "Fan redundancy lost",
            "Oem": {"Hpe": {"Repaired": repaired}},
        }
        bmc[ENTRIES] = {"Members": [member(1, **lost), member(2)]}
        assert bool(host.poll().conditions) is not repaired


@pytest.mark.parametrize("redirect", [True, False])
def test_redfish_follows_no_link_to_another_address(host, bmc, redirect):
    # The same server under another name, so that a broken guard reaches nobody else.
    other = host.bmc.redfish.url.replace("127.0.0.1", "localhost")
    page = {"Members": [], "Members@odata.nextLink": other}
    bmc[ENTRIES] = other if redirect else page
    with pytest.raises(SourceError, match="another address"):
        host.source.history()


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (ENTRIES, "requests"),
        ({"Members": [], "Members@odata.nextLink": ENTRIES}, "requests"),
        ({"Members": ["x" * 5000]}, "MiB"),
        ({"Members": [], "Members@odata.count": 10**6}, "entries"),
        ({"Members": [member(1)], "Members@odata.count": 2}, "1 of 2"),
        ({}, "no Members"),
        ([], "JSON"),
    ],
)
def test_redfish_refuses_a_bad_answer(host, bmc, monkeypatch, page, cause):
    monkeypatch.setattr(redfish_client, "MAX_REQUESTS", 4)
    monkeypatch.setattr(redfish_client, "MAX_BYTES", 4096)
    bmc[ENTRIES] = page
    with pytest.raises(SourceError, match=cause):
        host.source.history()


@pytest.mark.parametrize(
    ("change", "cause"), [({"verify": True}, "TLS"), ({"password": "wrong1"}, "401")]
)
def test_a_bad_certificate_or_login_is_a_fault(host, bmc, change, cause):
    host.bmc = BmcSettings(redfish=dataclasses.replace(host.bmc.redfish, **change))
    host.start()
    (fault,) = host.poll().faults
    assert cause in fault
    assert host.bmc.redfish.password not in f"{fault} {host.bmc}"


def settings(tmp_path, text):
    (tmp_path / "nova.conf").write_text(text)
    return sources.settings(conf.load([str(tmp_path / "nova.conf")]))


@pytest.mark.parametrize("start", ["http://bmc", "https://me:hidden@bmc", "bmc"])
def test_an_unsafe_address_is_refused_and_not_repeated(tmp_path, start):
    with pytest.raises(BadInput, match="redfish_url") as raised:
        settings(tmp_path, f"[uniserver_bmc]\nredfish_url = {start}{SERVICE}\n")
    assert "hidden" not in str(raised.value)


def test_the_debug_log_of_the_options_has_no_password(tmp_path, caplog):
    (path := tmp_path / "nova.conf").write_text(
        "[uniserver_bmc]\nipmitool_command = ipmitool -P hidden\n"
        "redfish_url = https://me:hidden@bmc\nredfish_password = hidden\n"
    )
    conf.load([str(path)]).log_opt_values(logging.getLogger(), logging.ERROR)
    assert "uniserver_bmc.redfish_url" in caplog.text
    assert "hidden" not in caplog.text


def test_auto_reads_the_bmc_only_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setattr(SourceSettings, "reads_this_machine", True)
    found = settings(tmp_path, f"[uniserver_sources]\nsysfs_root = {tmp_path}\n")
    assert "bmc" not in found.names
    (tmp_path / "class/ipmi/ipmi0").mkdir(parents=True)
    assert "bmc" in found.names
