"""Finds the errors among the messages of the kernel and of mcelog."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.simulation.replay.messages import Message
from nova_uniserver.simulation.replay.records import (
    CLOCK_IS_SET,
    Account,
    Record,
    Say,
    Witness,
)
from nova_uniserver.sources import machine_checks, places

_EDAC = re.compile(
    r"EDAC MC\d+: (?P<count>\d{1,9}) (?P<kind>[CU]E) "
    r"(?:(?:.*? )??on (?P<label>.*?) ?\((?P<details>.*))?"
)
# Before Linux 3.5. Its row is a chip select, and no row of cells.
_OLD_EDAC = re.compile(
    r"EDAC MC\d+: (?P<kind>[CU]E) (?:page (?P<page>0x\w+), offset (?P<offset>0x\w+))?"
    r'(?:.*labels? "(?P<label>.*?)")?'
)
_NO_LABEL = ("any memory", "unknown memory", "unknown label")

_HEX = r"(?:0x)?([0-9a-f]{1,16})\b"
# What comes before each line of a report of several lines, by who prints it.
_PREFIXES = (
    (Witness.MACHINE_CHECK, re.compile(r"mce: \[Hardware Error\]:\s*")),
    (Witness.FIRMWARE, re.compile(r"\{\d+\}\[Hardware Error\]:\s*")),
    (Witness.AMD_DECODER, re.compile(r"\[Hardware Error\]:\s*")),
    (Witness.EDAC_DRIVER, re.compile(r"EDAC \w+ MC\d+:\s*")),
    (Witness.MCELOG, re.compile(r"(?:mcelog: )?(?=[A-Z]{3,9} )")),
)
_FIRST_LINE = re.compile(r"CPU[ :]\d+(?:$|:? )|Error \d+, type: ")
_STATUS = re.compile(rf"(?:Bank \d+:|_STATUS\[.*\]:|^STATUS) {_HEX}", re.MULTILINE)
_BANK = re.compile(r"(?:\bBank |\bBANK |\bMC(?=\d+_STATUS)|^CPU \d+ )(\d{1,3})")
_ADDRESS = re.compile(rf"\b(?:ADDR|Error Addr:|physical_address:) {_HEX}")
_MASK = re.compile(rf"physical_address_mask: {_HEX}")
_MISC = re.compile(rf"\bMISC {_HEX}")
_MCGCAP = re.compile(rf"\bMCGCAP {_HEX}")
_SOCKET = re.compile(r"\bSOCKET(?:ID)? (\d{1,3})\b")
_TIME = re.compile(r"\bTIME (\d{1,10})\b")
_VENDOR = re.compile(r"\bPROCESSOR (\d{1,3}):")
_IPID = re.compile(rf"\bIPID:? {_HEX}")
#: The hardware ID, in IPID, of the memory controller of AMD's Zen.
_ZEN_CONTROLLER = 0x96
_ZEN_NAME = "Unified Memory Controller"
_SECTION = re.compile(r"Error \d+, type: (corrected|recoverable|fatal)")
_DIMM = re.compile(r"DIMM location: (?!not present)(.+)|fru_text: (.+)")
_LOST = re.compile(r"Machine check events logged")
#: A report has no more lines than this, and all come within these seconds.
_MOST_LINES, _MOST_SECONDS = 40, 5


@dataclasses.dataclass
class _Report:
    """The lines so far of a machine check, or of a record of the firmware."""

    witness: Witness
    first: Message
    lines: list[str]


def records(messages: Iterable[Message], say: Say) -> Iterator[Record]:
    """Yield each report of an error, and each host's first and last time."""
    reports: dict[tuple[str, Witness], _Report] = {}
    spans: dict[str, tuple[float, float]] = {}
    announced = described = zoneless = False
    for message in messages:
        host, text, time = message.host, message.text, message.time
        if time is not None and time >= CLOCK_IS_SET:
            first, last = spans.get(host, (time, time))
            spans[host] = min(first, time), max(last, time)
            zoneless |= message.zoneless
        if error := _edac_error(text):
            described = True
            yield _record(message, Witness.EDAC, error)
        elif line := _report_line(text):
            witness, rest = line
            announced |= bool(_LOST.match(rest))
            report = reports.get((host, witness))
            if _FIRST_LINE.match(rest):
                described = True
                yield from _decoded(report)
                reports[host, witness] = _Report(witness, message, [rest])
            elif report and _continues(report, message):
                report.lines.append(rest)
    for report in reports.values():
        yield from _decoded(report)
    yield from (Record(host, time) for host, span in spans.items() for time in span)
    if zoneless:
        say("its times have no zone, and are taken as UTC")
    if announced and not described:
        say("announces machine checks without details; add mcelog's or rasdaemon's log")


def _edac_error(text: str) -> ErrorCount | None:
    if "EDAC MC" not in text:
        return None
    if found := _EDAC.search(text):
        count, details = int(found["count"]), found["details"] or ""
    elif found := _OLD_EDAC.search(text):
        count, details = 1, f"page:{found['page']} offset:{found['offset']}"
    else:
        return None
    severity = Severity.CORRECTED if found["kind"] == "CE" else Severity.UNCORRECTED
    part = "" if found["label"] in (None, *_NO_LABEL) else found["label"]
    error = ErrorCount(
        Component.MEMORY, severity, count, part, places.from_edac(details)
    )
    return error if count else None


def _report_line(text: str) -> tuple[Witness, str] | None:
    for witness, prefix in _PREFIXES:
        if found := prefix.match(text):
            return witness, text[found.end() :]
    return None


def _continues(report: _Report, message: Message) -> bool:
    seconds = (message.time or 0) - (report.first.time or 0)
    return len(report.lines) < _MOST_LINES and abs(seconds) <= _MOST_SECONDS


def _decoded(report: _Report | None) -> Iterator[Record]:
    if not report:
        return
    text, message = "\n".join(report.lines), report.first
    if _SECTION.match(text):
        witness, error = Witness.FIRMWARE, _firmware_error(text)
    else:
        witness, error = report.witness, _machine_check(text, report.witness)
    # mcelog can write a record hours after the error.
    time = _number(_TIME, text, 10)
    if time and (witness is Witness.MCELOG or message.time is None):
        message = message._replace(time=time, clock="absolute", zoneless=False)
    if error:
        yield _record(message, witness, error)


def _machine_check(text: str, witness: Witness) -> ErrorCount | None:
    status = _number(_STATUS, text)
    if status is None or "THERMAL EVENT" in text:
        return None
    amd = (
        _number(_VENDOR, text, 10) in machine_checks.AMD_VENDORS
        or "Vendor AMD" in text
        or (witness is Witness.AMD_DECODER and "_STATUS[" in text)
    )
    zen = (_number(_IPID, text) or 0) >> 32 & 0xFFF == _ZEN_CONTROLLER
    check = machine_checks.MachineCheck(
        status,
        address=_number(_ADDRESS, text),
        misc=_number(_MISC, text),
        amd=amd,
        bank=_number(_BANK, text, 10),
        bank_name=_ZEN_NAME if zen or _ZEN_NAME in text else "",
        socket=_number(_SOCKET, text, 10),
        mcgcap=_number(_MCGCAP, text),
    )
    return machine_checks.decode(check)


def _firmware_error(text: str) -> ErrorCount | None:
    """Return the error in a section of an APEI record, if that is about memory."""
    if "section_type: memory error" not in text:
        return None
    corrected = text.partition("\n")[0].endswith(" corrected")
    mask = _number(_MASK, text) or 1
    vague_bits = (mask & -mask).bit_length() - 1
    names = [location or fru for location, fru in _DIMM.findall(text)]
    return ErrorCount(
        Component.MEMORY,
        Severity.CORRECTED if corrected else Severity.UNCORRECTED,
        1,
        names[-1].strip() if names else "",
        places.from_edac(text, _number(_ADDRESS, text), vague_bits),
    )


def _number(pattern: re.Pattern[str], text: str, base: int = 16) -> int | None:
    found = pattern.search(text)
    return int(found[1], base) if found else None


def _record(message: Message, witness: Witness, error: ErrorCount) -> Record:
    if message.time is None:
        raise BadInput(
            f"line {message.line}: the error has no date that can be read; save the "
            "log with journalctl -o short-iso, or with LC_ALL=C dmesg -T"
        )
    error = dataclasses.replace(error, count=error.count * message.repeats)
    account = Account(witness, message.clock, message.zoneless)
    return Record(message.host, message.time, error, account)
