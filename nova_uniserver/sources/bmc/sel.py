"""Decodes what `ipmitool sel elist` and `ipmitool sel list` print."""

import dataclasses
import datetime
import re

from nova_uniserver.policy.errors import DatedError
from nova_uniserver.sources.bmc import entries
from nova_uniserver.sources.bmc.entries import Entry

_RECORD = re.compile(r"\s*([0-9a-fA-F]{1,4}) *\|(.*)")
# A description can have bars of its own, in parentheses.
_EVENT = re.compile(r"([^|]*)\|([^|]*)\|([^|]*)\|(.*?)\| *(Asserted|Deasserted)\b(.*)")
_UNDATED = re.compile(r" *(Linux kernel panic|OEM record)")
_DATE = re.compile(r"(\d{1,4})([/.-])(\d\d?)[/.-](\d{1,4})")
_TIME = re.compile(r"(\d\d?):(\d\d):(\d\d)(?: ([AP]M))?(?: ([+-]\d\d)(\d\d)?)?")


def parse(text: str) -> list[Entry]:
    """Return the entries in the log's order. Lines that are no entries are skipped.

    A time is taken as UTC unless its zone is a number, since zones' names are not
    unique. ipmitool 1.8.19 writes dates as the locale does: the month is taken to be
    first, unless a date in the text shows that the day is.
    """
    lines = (_RECORD.match(line[: entries.MAX_TEXT]) for line in text.splitlines())
    records = [(found[1].lower(), found[2]) for found in lines if found]
    dates = (_DATE.match(rest.strip()) for _, rest in records)
    day_first = any(d and (d[2] == "." or 12 < int(d[1]) <= 31) for d in dates)
    found = (_entry(id, rest, day_first=day_first) for id, rest in records)
    return [each for each in found if each]


def dated_errors(text: str) -> list[DatedError]:
    return entries.dated_errors(parse(text))


def _entry(id: str, rest: str, *, day_first: bool) -> Entry | None:
    if _UNDATED.match(rest):
        return entries.interpret(id, None, "", rest, asserted=True)
    if found := _EVENT.match(rest):
        date, time, sensor, text, direction, more = found.groups()
    elif len(fields := rest.split("|", 3)) == 4:
        # An OEM record has no direction, and old releases print none for some events.
        (date, time, sensor, text), direction, more = fields, "Asserted", ""
    else:
        return None
    when = _time(date.strip(), time.strip(), day_first=day_first)
    asserted = direction == "Asserted"
    entry = entries.interpret(id, when, sensor, text + more, asserted=asserted)
    return entry if when else dataclasses.replace(entry, uptime=time.strip())


def _time(date: str, time: str, *, day_first: bool) -> float | None:
    if not (d := _DATE.match(date)) or not (t := _TIME.match(time)):
        return None
    month, day, year = int(d[1]), int(d[3]), int(d[4])
    if len(d[1]) == 4:
        year, month, day = month, day, year
    elif day_first:
        month, day = day, month
    if year < 100:
        year += 1900 if year >= 70 else 2000
    hour = int(t[1]) % 12 + 12 * (t[4] == "PM") if t[4] else int(t[1])
    clock = f"{hour:02}:{t[2]}:{t[3]}{t[5] or '+00'}:{t[6] or '00'}"
    try:
        moment = datetime.datetime.fromisoformat(f"{year}-{month:02}-{day:02}T{clock}")
    except ValueError:
        return None
    return moment.timestamp() if moment.timestamp() >= entries.CLOCK_IS_SET else None
