"""Splits a text log or an export of the journal into dated messages."""

import dataclasses
import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from nova_uniserver.exception import BadInput
from nova_uniserver.simulation.replay.records import Say

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TRADITIONAL = (
    rf"(?:[a-z]{{3}} )?(?P<month>{_MONTHS}) +(?P<day>\d\d?) "
    r"(?P<clock>\d\d:\d\d:\d\d(?:\.\d+)?)(?: (?P<year>\d{4})(?=\]))?"
)
_ISO = (
    r"(?:[a-z]{3} )?(?P<iso>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?)"
    r"(?: ?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)\b)?"
)
# Before the stamp there may be the file's name from grep, and the priority.
_STAMP = re.compile(
    r"\s*(?:[\w./-]+:)??(?:<\d+>)?"
    rf"(?P<dmesg>\[)?(?:{_TRADITIONAL}|{_ISO}|(?P<epoch>\d{{10}}\.\d{{6}}))(?(dmesg)\])\s",
    re.IGNORECASE,
)
_UPTIME = re.compile(r"\s*(?:<\d+>)?\[ *\d+\.\d+\]\s*")
_SENDER = re.compile(
    r"\s*(?:(?P<host>[\w.-]+) +)??"
    r"(?:(?P<tag>[\w./()@-]+)(?:\[\d+\])?:(?:\s+|$)|(?=last message repeated))"
)
# Some of the kernel's messages begin like a sender, if dmesg has added none.
_KERNEL = re.compile(r"\s*(?:EDAC |mce: |(?:\{\d+\})?\[Hardware Error\])")
_SENDERS = ("kernel", "mcelog")
_REPEATED = re.compile(r"message repeated (\d{1,9}) times: \[\s*(.*)\]")
_REPEATED_LAST = re.compile(r"last message repeated (\d{1,9}) times?")
_EPOCH = re.compile(r"PROCESSOR \S+ TIME (\d{10})\b")
_DAY = 86400
#: A stamp without a year that goes back by more days is in the next year.
_MOST_DAYS_BACK = 45


class Message(NamedTuple):
    line: int
    host: str
    #: Empty for a message that is neither the kernel's nor mcelog's.
    text: str
    #: None if the line has no date.
    time: float | None
    #: The kind of its stamp. Stamps of one kind agree on the time of a message.
    clock: str = ""
    zoneless: bool = False
    repeats: int = 1


def is_log_line(line: str) -> bool:
    """Return whether this is a line of syslog, journalctl or dmesg."""
    if not (stamp := _STAMP.match(line)):
        return bool(_UPTIME.match(line))
    return _from_dmesg(stamp) or bool(_SENDER.match(line, stamp.end()))


def _from_dmesg(stamp: re.Match[str]) -> bool:
    # Only dmesg puts both a comma and a zone into an ISO stamp.
    return bool(stamp["dmesg"] or (stamp["zone"] and "," in stamp["iso"]))


def from_text(lines: Iterable[str], calendar: "Calendar") -> Iterator[Message]:
    """Yield the message of each line of syslog, dmesg, journalctl or mcelog."""
    previous: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if not (stamp := _STAMP.match(line)):
            yield Message(number, "", _without_uptime(line), None)
            continue
        host, text, repeats = "", line[stamp.end() :], 1
        unsigned = _from_dmesg(stamp) or _KERNEL.match(text)
        if not unsigned and (sender := _SENDER.match(text)):
            host = sender["host"] or ""
            ours = sender["tag"] in (None, *_SENDERS)
            text = text[sender.end() :].strip() if ours else ""
        if match := _REPEATED.match(text):
            repeats, text = int(match[1]), match[2]
        elif match := _REPEATED_LAST.match(text):
            repeats, text = int(match[1]), previous.get(host, "")
        previous[host] = text = _without_uptime(text)
        try:
            time = calendar.time(stamp)
        except ValueError as error:
            raise BadInput(f"line {number}: its time is no date: {error}") from None
        zoneless = not (stamp["zone"] or stamp["epoch"])
        clock = "dmesg" if unsigned else "local" if zoneless else "absolute"
        yield Message(number, host, text, time, clock, zoneless, repeats)


def _without_uptime(text: str) -> str:
    uptime = _UPTIME.match(text)
    return (text[uptime.end() :] if uptime else text).strip()


@dataclasses.dataclass
class Calendar:
    """Dates a file's stamps in their order. Without a zone, they are in UTC."""

    #: Of the next stamp that has none.
    year: int
    _last: datetime.date | None = None

    def time(self, stamp: re.Match[str]) -> float:
        if stamp["epoch"]:
            return float(stamp["epoch"])
        if text := stamp["iso"]:
            text = (text + (stamp["zone"] or "")).upper().replace("UTC", "Z")
        else:
            day = _day(stamp)
            year = int(stamp["year"] or self.advance(day))
            text = f"{day.replace(year=year)}T{stamp['clock']}"
        moment = datetime.datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()

    def advance(self, day: datetime.date) -> int:
        """Return the year of the next stamp, which is on this day of a leap year."""
        step = (day - (self._last or day)).days
        self.year += (step < -_MOST_DAYS_BACK) - (step > 366 - _MOST_DAYS_BACK // 2)
        self._last = day
        return self.year


def _day(stamp: re.Match[str]) -> datetime.date:
    month = _MONTHS.split("|").index(stamp["month"].lower()) + 1
    return datetime.date(2000, month, int(stamp["day"]))


def calendar_of(lines: Iterable[str], modified: float, say: Say) -> Calendar:
    """Find the year in which a log begins, if its stamps have none.

    A machine check states its own time. Without one, the log ends in the twelve months
    before the file was last changed.
    """
    walk, leap_years, day, known = Calendar(0), set(), None, None
    for line in lines:
        if not (stamp := _STAMP.match(line)):
            continue
        if not stamp["month"] or stamp["year"]:
            continue
        try:
            day = _day(stamp)
        except ValueError:
            continue
        walk.advance(day)
        if (day.month, day.day) == (2, 29):
            leap_years.add(walk.year)
        if epoch := _EPOCH.search(line):
            known = _latest_year(day, int(epoch[1]) + 180 * _DAY) - walk.year
    if day is None:
        return walk
    first = known or _latest_year(day, modified + _DAY) - walk.year
    if leap_years:
        first -= (first + min(leap_years)) % 4
    if not known:
        say(
            f"its times have no year; its last line is taken to be from "
            f"{first + walk.year}, going by the date of the file"
        )
    return Calendar(first)


def _latest_year(day: datetime.date, limit: float) -> int:
    last = datetime.datetime.fromtimestamp(limit, datetime.UTC)
    return last.year - ((day.month, day.day) > (last.month, last.day))


def from_export(file: IO[bytes]) -> Iterator[Message]:
    """Yield the messages of ``journalctl -o export``."""
    fields: dict[str, str] = {}
    number = 0
    while line := file.readline(2**20):
        number += 1
        name, is_text, value = line.rstrip(b"\r\n").partition(b"=")
        if is_text:
            fields[name.decode("utf-8-sig", "replace")] = value.decode(errors="replace")
        elif name:
            # Binary data, after its size. None of the messages of interest is binary.
            size = int.from_bytes(file.read(8), "little")
            if size > 2**30:
                raise BadInput(f"line {number}: is no field of a journal's export")
            file.seek(size + 1, 1)
        elif fields:
            yield _from_entry(number, fields)
            fields = {}
    if fields:
        yield _from_entry(number, fields)


def from_json(lines: Iterable[str]) -> Iterator[Message]:
    """Yield the messages of ``journalctl -o json`` or ``-o json-pretty``."""
    pending: list[str] = []
    for number, line in enumerate(lines, 1):
        if pending or line.strip():
            pending.append(line)
        if (len(pending) == 1 and line.strip() != "{") or line.rstrip() == "}":
            try:
                fields = dict(json.loads("".join(pending)))
            except (ValueError, TypeError, RecursionError):
                raise BadInput(f"line {number}: is no journal entry in JSON") from None
            pending = []
            yield _from_entry(number, fields)
    if pending:
        raise BadInput("ends in the middle of a journal entry")


def _from_entry(line: int, fields: Mapping[str, Any]) -> Message:
    text = {name: value for name, value in fields.items() if isinstance(value, str)}
    stamp = text.get("__REALTIME_TIMESTAMP", "")
    time = int(stamp) / 1e6 if re.fullmatch(r"\d{1,18}", stamp) else None
    ours = text.get("SYSLOG_IDENTIFIER", "kernel") in _SENDERS
    message = text.get("MESSAGE", "").strip() if ours else ""
    return Message(line, text.get("_HOSTNAME", ""), message, time, "absolute")
