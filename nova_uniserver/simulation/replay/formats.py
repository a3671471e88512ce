"""Recognises a log by its content, and reads it."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from nova_uniserver import clock
from nova_uniserver.exception import BadInput
from nova_uniserver.simulation.replay import csvlog, kernellog, messages
from nova_uniserver.simulation.replay.records import (
    CLOCK_IS_SET,
    Account,
    Record,
    Say,
    Witness,
)
from nova_uniserver.sources import rasdaemon
from nova_uniserver.sources.base import SourceError
from nova_uniserver.sources.bmc import log_entries, sel
from nova_uniserver.sources.bmc.entries import Entry

EXPECTED = (
    "a rasdaemon database, a kernel log, an mcelog log, the output of ipmitool sel "
    "elist, Redfish log entries, or a CSV file"
)
#: Of any file, after decompression. Those that are read whole have the CSV's limit.
MAX_BYTES = 2_000_000_000
MAX_RECORDS = 2_000_000
_HEAD = 1 << 18
_MAX_LINE = 1 << 20
_GZIP, _SQLITE = b"\x1f\x8b", b"SQLite format 3\0"
_TO_CONVERT: dict[bytes | tuple[bytes, ...], str] = {
    b"LPKSHHRH": "is a binary journal; convert it with journalctl -o export",
    (b"\xfd7zXZ", b"BZh91AY", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"): (
        "is compressed, but not with gzip; unpack it"
    ),
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is UTF-16 text; save it as UTF-8",
}
_EXPORT = re.compile(r"^__REALTIME_TIMESTAMP=", re.MULTILINE)
_JSON = re.compile(r'\s*(\[\s*)*(\{\s*["}]|\])')
_SPACE = re.compile(r"\s*")
_UNSTAMPED = re.compile(
    r"^(mcelog: |Hardware event\.|STATUS \w+( MCGSTATUS|\s*$)|-- No entries --"
    r"|-- (Logs|Journal) begins? at)|EDAC MC\d|\[Hardware Error\]",
    re.MULTILINE,
)
_EMPTY_SEL = re.compile(r"SEL has no entries|^ *\w+ \| +Pre-Init", re.MULTILINE)
_LOCAL_DATE = re.compile(r"\| (\d\d?)/(\d\d?)/\d\d \|")
_DAY = 86400


class UnknownFormat(BadInput):
    """The file is no log at all, as opposed to a log with a fault."""


def read(path: Path, say: Say) -> list[Record]:
    """Return a file's records. A BadInput does not name the file."""
    try:
        with contextlib.ExitStack() as stack:
            file = _plain(path, stack)
            return _read(file, path, say)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"cannot be decompressed: {error}") from None
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None


def _plain(path: Path, stack: contextlib.ExitStack) -> IO[bytes]:
    """Open the file, or a temporary copy if it is a pipe or is compressed."""
    file: IO[bytes] = stack.enter_context(path.open("rb"))
    if not path.is_file():
        file = _copy(file, stack)
    compressed = file.read(len(_GZIP)) == _GZIP
    file.seek(0)
    if compressed:
        file = _copy(cast(IO[bytes], gzip.GzipFile(fileobj=file)), stack)
    return file


def _copy(file: IO[bytes], stack: contextlib.ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    while chunk := file.read(_HEAD):
        copy.write(chunk)
        _check_size(copy.tell())
    copy.seek(0)
    return copy


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"larger than the limit of {MAX_BYTES:,} bytes")


def _read(file: IO[bytes], path: Path, say: Say) -> list[Record]:
    start, size = file.read(_HEAD), file.seek(0, io.SEEK_END)
    file.seek(0)
    head = start.decode("utf-8-sig", "replace").replace("\0", "")
    for magic, advice in _TO_CONVERT.items():
        if start.startswith(magic):
            raise BadInput(advice)
    if start[257:262] == b"ustar":
        raise UnknownFormat("is a tar archive; unpack it")
    if csvlog.has_header(head):
        return _csv_records(file, size, say)
    _check_size(size)
    if start.startswith(_SQLITE):
        found: Iterable[Record] | None = _database_records(Path(file.name))
    else:
        found = _text_records(file, head, size, path, say)
    if found is None and _named_csv(path):
        # This says what the header lacks.
        return _csv_records(file, size, say)
    if found is None:
        raise UnknownFormat(f"is not {EXPECTED} with the columns host, time, severity")
    records = list(itertools.islice(found, MAX_RECORDS + 1))
    if len(records) > MAX_RECORDS:
        raise BadInput(f"holds more than the limit of {MAX_RECORDS:,} records")
    return _credible(records, say)


def _text_records(
    file: IO[bytes], head: str, size: int, path: Path, say: Say
) -> Iterable[Record] | None:
    """Return the records of a text that is no CSV, or None if its format is unknown."""
    if not head.strip() and size <= _HEAD and not _named_csv(path):
        # A failed export looks the same.
        say("is empty, and is taken as a log without errors")
        return ()
    if _EXPORT.search(head):
        return kernellog.records(messages.from_export(file), say)
    if _JSON.match(head) and '"__REALTIME_TIMESTAMP"' in head:
        return kernellog.records(messages.from_json(_lines(file)), say)
    if _JSON.match(head):
        return _redfish_records(_text(file, size))
    if any(each.time for each in sel.parse(head)) or _EMPTY_SEL.search(head):
        return _sel_records(_text(file, size), say)
    if _UNSTAMPED.search(head) or any(map(messages.is_log_line, head.splitlines())):
        modified = path.stat().st_mtime if path.is_file() else clock.now()
        calendar = messages.calendar_of(_lines(file), modified, say)
        return kernellog.records(messages.from_text(_lines(file), calendar), say)
    return None


def _named_csv(path: Path) -> bool:
    return bool({".csv", ".tsv"} & {each.lower() for each in path.suffixes})


def _csv_records(file: IO[bytes], size: int, say: Say) -> list[Record]:
    csvlog.check_size(size)
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="") as text:
        return csvlog.read(text, say)


def _lines(file: IO[bytes]) -> Iterator[str]:
    """Yield the file's lines from its start."""
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig", "replace")
    try:
        while line := text.readline(_MAX_LINE):
            # A crash leaves zeros in a log, and the next boot writes after them.
            yield line.rpartition("\0")[2]
    finally:
        if not file.closed:
            text.detach()


def _text(file: IO[bytes], size: int) -> str:
    csvlog.check_size(size)
    return file.read().decode("utf-8-sig", "replace")


def _database_records(path: Path) -> list[Record]:
    try:
        errors = rasdaemon.history(path, MAX_RECORDS + 1)
    except SourceError as error:
        raise BadInput(str(error).removeprefix(f"{path}: ")) from None
    account = Account(Witness.RASDAEMON)
    return [Record("", time or 0.0, error, account) for time, error in errors]


def _sel_records(text: str, say: Say) -> list[Record]:
    dates = [(int(a), int(b)) for a, b in _LOCAL_DATE.findall(text)]
    if dates and all(max(each) <= 12 for each in dates):
        say("its dates can be read in two ways; the month is taken to be first")
    zoneless = not re.search(r":\d\d (?:[AP]M )?(?:UTC|GMT|[+-]\d\d)", text)
    if (entries := sel.parse(text)) and zoneless:
        say("its times have no zone, and are taken as UTC")
    return _bmc_records(entries, Witness.SEL)


def _redfish_records(text: str) -> list[Record]:
    documents = list(_documents(text))
    entries = [entry for each in documents for entry in log_entries.parse(each)]
    if not entries and (
        members := [m for d in documents for m in log_entries.members(d)]
    ):
        if all(set(each) == {"@odata.id"} for each in members):
            raise BadInput("has only links to log entries; fetch it with ?$expand=.")
        if any("error" in each for each in members):
            raise BadInput("holds a BMC's error message instead of its log entries")
        raise UnknownFormat("is JSON, but holds no Redfish log entries")
    # Pages overlap if the log has grown between two requests.
    return _bmc_records(list(dict.fromkeys(entries)), Witness.REDFISH)


def _documents(text: str) -> Iterator[Any]:
    """Yield each JSON document. A log's pages may be joined in one file."""
    decoder, end = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        try:
            document, end = decoder.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise BadInput(f"is not valid JSON: {error}") from None
        yield document


def _bmc_records(entries: Iterable[Entry], witness: Witness) -> list[Record]:
    # A BMC's clock often shows local time, whatever zone it states.
    account = Account(witness, zoneless=True)
    return [Record("", each.time or 0.0, each.error, account) for each in entries]


def _credible(records: Sequence[Record], say: Say) -> list[Record]:
    """Return the records without those of a clock that was not set, or was ahead."""
    latest = clock.now() + 2 * _DAY
    kept, lost = [], 0
    for each in records:
        if CLOCK_IS_SET <= each.time <= latest:
            kept.append(each)
        elif each.error:
            lost += each.error.count
    if lost and not any(each.error for each in kept):
        raise BadInput("none of its errors has a date from 2001 to today")
    if lost:
        say(f"errors without a date from 2001 to today are left out: {lost:,}")
    return kept
