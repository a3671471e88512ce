import tracemalloc
from pathlib import Path

import pytest

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.simulation.replay import csvlog, errorlog
from nova_uniserver.simulation.replay.records import Log

HEADER = "host,time,severity,count\n"
ROWS = "a,1700000000,corrected,3\nb,1700000000,deferred,1\na,1700000600,uncorrected,1\n"
CLEAN = HEADER + ROWS


def memory(severity: str, count: int) -> ErrorCount:
    return ErrorCount(Component.MEMORY, Severity(severity), count)


def read(folder: Path, text: str, encoding: str = "utf-8") -> Log:
    path = folder / "log.csv"
    path.write_bytes(text.encode(encoding))
    return errorlog.read(path)


SAME_LOG = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR alone": CLEAN.replace("\n", "\r"),
    "letter case": HEADER.upper() + ROWS.replace("corr", "CORR").replace("\na", "\nA"),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": 'Errors of the 19" racks, by host\n\n' + CLEAN,
    "comment": CLEAN + "# DIMM replaced\n",
    "extra columns": CLEAN.replace("\n", ',country,"one, two"\n'),
    "trailing separators": HEADER + ROWS.replace("\n", ",,\n"),
    "two files joined": CLEAN.replace("\nb", "\n\ufeff" + HEADER + "b"),
    "short severities": CLEAN.replace("uncorrected", "UE").replace("corrected", "CE"),
    "fatal": CLEAN.replace("uncorrected", "Fatal"),
    "empty places": HEADER.replace("\n", ",part,bank,row,column,address\n")
    + ROWS.replace("\n", ",,,N/A,-1,\n"),
    "other order and no count": "severity,host,time\n"
    "uncorrected,a,2023-11-14T22:23:20Z\ndeferred,b,1700000000\n"
    + "corrected,a,1700000000\n"
    * 3,
}


@pytest.mark.parametrize("form", SAME_LOG)
def test_each_form_of_one_log_gives_the_same_entries(tmp_path: Path, form: str) -> None:
    assert read(tmp_path, SAME_LOG[form]) == {
        "a": [
            (1700000000, (memory("corrected", 3),)),
            (1700000600, (memory("uncorrected", 1),)),
        ],
        "b": [(1700000000, (memory("deferred", 1),))],
    }


def test_rows_of_one_host_and_time_become_one_entry(tmp_path: Path) -> None:
    log = read(tmp_path, HEADER + "a,0,deferred,2\na,0,corrected,1\na,0,deferred,5\n")
    assert log == {"a": [(0, (memory("corrected", 1), memory("deferred", 7)))]}


def test_a_count_of_zero_keeps_the_host_and_the_time(tmp_path: Path) -> None:
    assert read(tmp_path, HEADER + "a,600,uncorrected,0\n") == {"a": [(600, ())]}


@pytest.mark.parametrize("row", ["4660", "0x1234", "0X1234", "4660.0", '"4,660"'])
def test_a_place_is_read_in_decimal_or_hexadecimal(tmp_path: Path, row: str) -> None:
    header = "host,time,severity,part,bank,row,column,address\n"
    log = read(tmp_path, f"{header}a,0,ce,DIMM A1,0.1,{row},0,{2**63 + 1}\n")
    ((_, (error,)),) = log["a"]
    assert (error.part, error.place) == ("DIMM A1", Place("0.1", 4660, 0, 2**63 + 1))


@pytest.mark.parametrize("cell", ["192.0.2.7", "12ab", "1.2E+11", str(2**64)])
def test_a_column_that_holds_no_places_is_ignored_aloud(
    tmp_path: Path, caplog: pytest.LogCaptureFixture, cell: str
) -> None:
    log = read(tmp_path, f"host,time,severity,address\na,0,ce,12\na,0,ce,{cell}\n")
    assert log == {"a": [(0, (memory("corrected", 2),))]}
    assert f"line 3: address '{cell}'" in caplog.text


BAD_LOGS = {
    "line 1: no column named host, time, severity": "",
    "line 2: no column named time": "Title\nhost,date,severity\n",
    "line 1: no rows": HEADER,
    "line 1: more than one column is named time": "host,time,time,severity\n",
    "line 1: column 'error count' may hold": "host,time,severity,Error Count\n",
    "line 1: column 'conut' may hold": "host,time,severity,conut\n",
    "line 5: severity 'grave' is not one of": CLEAN + "a,1700000000,grave,1\n",
    "line 5: count is empty": CLEAN + "a,1700000000,corrected\n",
    "line 5: host is empty": CLEAN + ",1700000000,corrected,1\n",
    "line 5: host '#N/A' is not": CLEAN + "#N/A,1700000000,corrected,1\n",
    "line 5: more cells": CLEAN + "a,1700000000,corrected,1,200\n",
    "line 2: unexpected end of data": HEADER + '"' + ROWS,
    "line 8: time '1.7E+09' is in sci": "Title\n\n" + CLEAN + "\na,1.7E+09,ce,1\n",
    "line 5: time is more than 40 years": CLEAN + "a,2923-11-14,ce,1\n",
    "line 2: time is more than 40 years": HEADER + "a,1023-11-14,ce,1\n" + ROWS,
    "line 2: the times look like a spreadsheet's": HEADER + "a,45244.93,ce,1\n",
    "line 2: the times look like dates without": HEADER + "a,20231114,ce,1\n",
    "line 2: the times look like dates and times": HEADER + "a,202311142213,ce,1\n",
}


@pytest.mark.parametrize("message", BAD_LOGS)
def test_a_bad_log_gets_one_line_with_file_line_and_cause(
    tmp_path: Path, message: str
) -> None:
    with pytest.raises(BadInput) as refusal:
        read(tmp_path, BAD_LOGS[message])
    assert str(refusal.value).startswith(f"{tmp_path / 'log.csv'}: {message}")
    assert "\n" not in str(refusal.value)


def test_another_encoding_is_refused_at_its_first_bad_line(tmp_path: Path) -> None:
    with pytest.raises(BadInput, match="line 5: not UTF-8"):
        read(tmp_path, CLEAN + "été,1700000000,corrected,1\n", "cp1252")


def test_a_missing_file_is_named(tmp_path: Path) -> None:
    with pytest.raises(BadInput, match=r"none\.csv: cannot be read: No such file"):
        errorlog.read(tmp_path / "none.csv")


def test_a_file_past_the_size_limit_is_refused(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(csvlog, "MAX_BYTES", len(CLEAN))
    assert len(read(tmp_path, CLEAN)) == 2
    with pytest.raises(BadInput, match="larger than the limit"):
        read(tmp_path, CLEAN + "\n")


HUGE_ROWS = {
    "one cell": lambda: CLEAN + "x" * 20_000_000,
    "many cells": lambda: CLEAN + "ab," * 7_000_000,
    "many quoted lines": lambda: CLEAN + '"a\n",' * 4_000_000,
    "above the header": lambda: "\n" * 4 + "ab," * 7_000_000 + "\n" + CLEAN,
}


@pytest.mark.parametrize("form", HUGE_ROWS)
def test_a_huge_row_is_refused_in_little_memory(tmp_path: Path, form: str) -> None:
    path = tmp_path / "log.csv"
    path.write_text(HUGE_ROWS[form]())
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="line 5: "):
            errorlog.read(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000
