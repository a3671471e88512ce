import gzip
import os
import threading

import pytest

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.simulation.replay import errorlog, formats
from tests import command
from tests.unit.simulation.replay import samples
from tests.unit.simulation.replay.samples import HISTORY, START, edac
from tests.unit.sources.ras import Ras

DAY = 86400
EXPECTED = [(time, severity, 1) for time, severity, _ in HISTORY]
HEAD = "2024-01-01T00:00:00Z node1 kernel:"


def write(path, content, modified=START + 30 * DAY):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    os.utime(path, (modified, modified))
    return path


def counts(entries):
    return [(time, e.severity, e.count) for time, errors in entries for e in errors]


def errors_in(folder, *lines):
    path = write(folder / "x", "".join(f"{HEAD} {line}\n" for line in lines))
    return [each for _, errors in errorlog.read(path)["node1"] for each in errors]


def database(path):
    ras = Ras(path)
    for time, severity, address in HISTORY:
        when = samples.date(time + 3600, "%F %T +0100")
        ras.memory(kind=severity.title(), timestamp=when, address=address, grain=5)
    return path


@pytest.mark.parametrize("form", samples.ALL)
@pytest.mark.parametrize("saved", ["plain", "gzip", "windows"])
def test_each_format_gives_the_same_errors(tmp_path, form, saved):
    content = samples.ALL[form].encode()
    if saved == "gzip":
        content = gzip.compress(content)
    elif saved == "windows" and form != "export":
        content = b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")
    ((host, entries),) = errorlog.read(write(tmp_path / "rack7.txt", content)).items()
    assert host == ("node1" if form in samples.NAMED else "rack7")
    assert counts(entries) == EXPECTED
    if form in samples.WITH_ADDRESSES:
        found = [each.place.address for _, errors in entries for each in errors]
        assert found == [address for _, _, address in HISTORY]


def test_a_database_is_read_and_left_as_it_was(tmp_path):
    path = database(tmp_path / "node1.db")
    before = path.read_bytes()
    assert counts(errorlog.read(path)["node1"]) == EXPECTED
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    packed = write(tmp_path / "node1.db.gz", gzip.compress(before))
    assert errorlog.read(packed) == errorlog.read(path)


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[samples.ALL["json"]]).start()
    assert counts(errorlog.read(pipe)["node1"]) == EXPECTED


def test_errors_in_all_of_a_hosts_files_count_once(tmp_path):
    for number, text in enumerate(samples.ALL.values()):
        write(tmp_path / "n1" / "var" / "log" / f"kern.log.{number}", text)
    database(tmp_path / "n1" / "ras-mc_event.db")
    ((host, entries),) = errorlog.read(tmp_path).items()
    assert (host, counts(entries)) == ("node1", EXPECTED)


@pytest.mark.parametrize("ahead", [-8 * 3600, 19800])
def test_logs_in_local_time_do_not_double_the_errors(tmp_path, ahead):
    database(tmp_path / "node1.db")
    write(tmp_path / "syslog", samples.stamped("%b %e %T node1 kernel:", ahead))
    write(tmp_path / "node1-sel.txt", samples.sel(ahead))
    assert counts(errorlog.read(tmp_path)["node1"]) == EXPECTED


def test_rotated_files_add_up(tmp_path):
    line = "2024-01-01T00:00:{:02}Z {} kernel: " + edac() + "\n"
    write(tmp_path / "kern.log.2.gz", gzip.compress(line.format(0, "a").encode()))
    write(tmp_path / "kern.log.1", line.format(5, "a.example.org") * 2)
    write(tmp_path / "kern.log", line.format(10, "A"))
    (entries,) = errorlog.read(tmp_path).values()
    assert [count for _, _, count in counts(entries)] == [1, 2, 1]


def test_an_edac_line_gives_the_part_and_the_place(tmp_path):
    place = Place("rank 0 group 1 bank 3", 0x1A2B, 0x3F8, 0x2_4680_1040)
    assert errors_in(tmp_path, edac(count=7)) == [
        ErrorCount(Component.MEMORY, Severity.CORRECTED, 7, samples.LABEL, place)
    ]


AMD = [
    "[Hardware Error]: Corrected error, no action required.",
    "[Hardware Error]: CPU:0 (17:31:0) MC17_STATUS[-|CE|AddrV]: 0x9c2040000000011b",
    "[Hardware Error]: Error Addr: 0x0000000123456780",
    "[Hardware Error]: IPID: 0x0000009600050f00, Syndrome: 0x000000000a800200",
]
APEI = [
    f"{{3}}[Hardware Error]: {line}"
    for line in (
        "event severity: corrected",
        " Error 0, type: corrected",
        " fru_text: B2",
        "  section_type: memory error",
        "  physical_address: 0x0000000246801040",
        "  physical_address_mask: 0xffffffffffffffc0",
        "  node: 1 card: 0 module: 0 rank: 1 bank: 2 row: 400 column: 16",
    )
]
TOTALS = {
    "AMD's decoder": (AMD, 1),
    "AMD's decoder and EDAC": (
        [*AMD, "EDAC MC0: 1 CE on mc#0csrow#2channel#0 (csrow:2 page:0x4 offset:0x0)"],
        1,
    ),
    "the firmware and EDAC": ([*APEI, edac()], 1),
    "two errors in a second": ([edac(), edac()], 2),
    "a machine check in another page": (
        [edac(), *samples.machine_check(START, "corrected", 0x5000)],
        2,
    ),
    "rsyslog's repeats": ([edac(), f"message repeated 4 times: [ {edac()}]"], 5),
    "an old kernel": (['EDAC MC0: CE row 2, channel 0, label "A1": read error'], 1),
    "a driver's start": (["EDAC MC0: Giving out device to module skx_edac"], 0),
}


@pytest.mark.parametrize("case", TOTALS)
def test_kernel_messages_count_each_memory_error_once(tmp_path, case):
    lines, total = TOTALS[case]
    found = errors_in(tmp_path, *lines)
    assert sum(each.count for each in found) == total
    assert all((e.component, e.severity) == ("memory", "corrected") for e in found)


def test_the_firmwares_record_gives_the_part_and_the_place(tmp_path):
    (error,) = errors_in(tmp_path, *APEI)
    assert (error.part, error.place.row, error.place.address) == (
        "B2",
        400,
        0x246801040,
    )


def test_a_central_log_keeps_hosts_senders_and_repeats_apart(tmp_path):
    lines = [
        f"a kernel: {edac()}",
        f"b sudo: COMMAND=/bin/grep {edac()}",
        "a last message repeated 3 times",
        "b last message repeated 9 times",
    ]
    path = write(tmp_path / "all", "".join(f"Jan  1 00:00:00 {x}\n" for x in lines))
    totals = {host: counts(entries) for host, entries in errorlog.read(path).items()}
    assert totals == {"a": [(START + 3600, "corrected", 4)], "b": []}


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        (["Dec 30", "Jan  2"], ["2023-12-30", "2024-01-02"]),
        (["Nov  5"], ["2023-11-05"]),
        (["Aug  1", "Mar  1", "Jan  9"], ["2022-08-01", "2023-03-01", "2024-01-09"]),
        (["Jan  2", "Dec 30"], ["2023-12-30", "2024-01-02"]),
        (["Feb 29"], ["2020-02-29"]),
    ],
)
def test_a_missing_year_follows_from_the_files_date(tmp_path, caplog, days, expected):
    text = "".join(f"{day} 12:00:00 a kernel: {edac()}\n" for day in days)
    entries = errorlog.read(write(tmp_path / "syslog", text))["a"]
    assert [samples.date(time, "%F") for time, _ in entries] == expected
    assert "no year" in caplog.text
    assert "no zone" in caplog.text


def test_a_machine_check_tells_the_year_of_an_old_log(tmp_path):
    path = write(tmp_path / "syslog", samples.ALL["syslog"], START + 900 * DAY)
    assert counts(errorlog.read(path)["node1"]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "host"),
    [
        ("db-1.log", "db-1"),
        ("db-1.example.org.log.2.gz", "db-1.example.org"),
        ("192.0.2.7.sel", "192.0.2.7"),
        ("192.0.2.7", "192.0.2.7"),
        ("mcelog_db-1.1.gz", "db-1"),
        ("db-1-mcelog-20240101", "db-1"),
        ("db-1/sel_elist.txt", "db-1"),
        ("db-1/var/log/mcelog.1", "db-1"),
    ],
)
def test_a_file_or_its_folder_names_the_host(tmp_path, name, host):
    write(tmp_path / name, samples.mcelog())
    assert list(errorlog.read(tmp_path)) == [host]


HEALTHY = [
    "",
    "-- No entries --\n",
    "SEL has no entries\n",
    '{"Members": []}',
    "[    0.000000] Linux version 6.1.0\n",
    "Jan  1 00:00:00 kernel: Linux version 6.1.0\n",
    "mcelog: failed to prefill DIMM database from DMI data\n",
    "   1 | 01/01/2024 | 00:00:00 | Fan #0x30 | Lower Critical | Asserted\n",
]


@pytest.mark.parametrize("text", HEALTHY)
def test_a_log_without_errors_is_a_healthy_host(tmp_path, text):
    log = errorlog.read(write(tmp_path / "good.txt", text))
    assert counts(log["good"]) == []


def test_healthy_hosts_share_the_time(tmp_path):
    def figures(*paths):
        (row,) = (r for r in command.run("replay", *paths).result if r["default"])
        return row["failures"], row["flagged_share"]

    Ras(good := tmp_path / "good.db")
    lines = [
        f"{HEAD} {edac('uncorrected')}",
        "2024-01-02T00:00:00Z node1 cron[1]: hello",
    ]
    bad = write(tmp_path / "bad", "\n".join(lines))
    assert [figures(good), figures(bad), figures(good, bad)] == [
        (0, 0),
        (1, 1),
        (1, 0.5),
    ]
    plot = tmp_path / "plot.svg"
    assert command.run("replay", good, "--plot", plot, "--host", "good").status == 0


def test_other_files_in_a_folder_are_left_out_aloud(tmp_path, caplog):
    write(tmp_path / "README", "Collected on Monday.\n")
    with pytest.raises(BadInput, match="holds no log"):
        errorlog.read(tmp_path)
    write(tmp_path / "a.sel", samples.sel())
    assert list(errorlog.read(tmp_path)) == ["a"]
    assert "README: left out" in caplog.text


def test_errors_of_an_unset_clock_are_left_out_aloud(tmp_path, caplog):
    early = "   1 |  Pre-Init  |0000000012| Memory #0x02 | Correctable ECC | Asserted\n"
    path = write(tmp_path / "a.sel", early + samples.sel())
    assert counts(errorlog.read(path)["a"]) == EXPECTED
    assert "left out: 1" in caplog.text


BAD = {
    "line 2: the error has no date": f"[ 1.000000] Linux\n[ 2.000000] {edac()}\n",
    "line 1: the error has no date": f"[Mo Mär  4 10:00:00 2024] {edac()}\n",
    "line 1: its time is no date": f"Feb 30 10:00:00 a kernel: {edac()}\n",
    "none of its errors has a date": f"1970-01-01T00:00:09Z a kernel: {edac()}\n",
    "is not a rasdaemon database": "Dear colleague,\n",
    "is not valid JSON": samples.redfish()[:-9],
    "has only links": '{"Members": [{"@odata.id": "/redfish/v1/x/1"}]}',
    "holds a BMC's error message": '{"error": {"code": "Base.1.0.GeneralError"}}',
    "line 21: is no journal entry": samples.ALL["json"][:-9],
    "cannot be decompressed": gzip.compress(samples.sel().encode())[:-9],
    "is UTF-16": samples.sel().encode("utf-16"),
    "is a binary journal": b"LPKSHHRH" + bytes(99),
    "is corrupt": b"SQLite format 3\0" + bytes(999),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_file_that_cannot_be_used_says_why(tmp_path, cause):
    path = write(tmp_path / "a", BAD[cause])
    with pytest.raises(BadInput) as refusal:
        errorlog.read(path)
    assert str(refusal.value).startswith(f"{path}: {cause}")


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 1000)
    with pytest.raises(BadInput, match="larger than the limit"):
        errorlog.read(write(tmp_path / "a.gz", gzip.compress(b"\n" * 1001)))
