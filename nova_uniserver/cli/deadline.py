"""Reads durations and deadlines as people type them."""

import datetime
import re
import time
import zoneinfo

from nova_uniserver.exception import BadInput

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 604800),
}
_LONGEST = 90 * _UNITS["d"]
_WEEKDAYS = (
    *("monday", "tuesday", "wednesday", "thursday"),
    *("friday", "saturday", "sunday"),
)
_AMOUNT = r"(\d{1,9}(?:\.\d+)?) ?([a-z]+)"
# Other ways to say a duration, and what they mean.
_SPELLINGS = (
    (r"^(?:in |within |\+)", ""),
    (r"^\.(?=\d)", "0."),
    (r"^half an hour$", "30m"),
    (r"^(?:an?|one) ", "1 "),
    (r"^(\d+),(\d\d?)(?= ?[a-z])", r"\1.\2"),
    (r"^(\d+h) ?(\d\d)$", r"\1\2m"),
    (r"^p(\d+[wd])$", r"\1"),
    (r"^p(\d+d)?t(?=\d)", r"\1"),
)
_DAY = r"[a-z]+|\d{4}-\d\d-\d\d"
_TIME = re.compile(
    rf"(?:(?P<day>{_DAY})(?: at |,? |t))?"
    r"(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.\d+)?)?)?"
    r" ?(?P<half>[ap]\.?m\.?(?![a-z]))? ?(?P<rest>.*)"
)
_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(\d\d?)(?::?([0-5]\d))?")


class _Unclear(ValueError):
    """The message says what a time lacks."""


def duration(option: str, text: str, least: str = "1s", most: str = "90d") -> float:
    """Return the seconds of a duration such as 90m, 2h30m or "2 hours"."""
    seconds = _duration(_plain(text))
    low, high = (_duration(each) or 0 for each in (least, most))
    if seconds is None or not low <= seconds <= high:
        raise BadInput(
            f"{option}: {text!r} is no duration from {least} to {most}, such as 30m"
        )
    return seconds


def moment(option: str, text: str, now: float) -> float:
    """Return the time that a duration or a time of day means. It is in the future."""
    words = _plain(text)
    try:
        seconds = _duration(words)
        found = _time(words, now) if seconds is None else now + seconds
    except (ValueError, OverflowError) as error:
        cause = error if isinstance(error, _Unclear) else "is no duration and no time"
        raise BadInput(
            f"{option}: {text!r} {cause}; give a duration such as 2h30m, or a time "
            "such as 06:00, 6pm, 'friday 18:00' or '2031-05-17 06:00 UTC'"
        ) from None
    if found <= now:
        raise BadInput(f"{option}: {text!r} has passed")
    if found > now + _LONGEST:
        raise BadInput(f"{option}: {text!r} is more than 90 days away")
    return found


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _duration(words: str) -> float | None:
    for pattern, meaning in _SPELLINGS:
        words = re.sub(pattern, meaning, words)
    if not re.fullmatch(rf"(?:{_AMOUNT}(?:,? and |,? )?)+", words):
        return None
    amounts = re.findall(_AMOUNT, words)
    if any(unit not in _UNITS for _, unit in amounts):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in amounts)


def _time(words: str, now: float) -> float:
    """Return the next such time, or raise ValueError. By default it is local time."""
    words = words.replace("noon", "12pm").replace("midnight", "24:00")
    if re.fullmatch(r"\d+(\.\d)?", words):
        raise _Unclear("has no unit")
    if re.fullmatch(_DAY, words):
        _days(words, datetime.date.fromtimestamp(now))
        raise _Unclear("has no time of day")
    found = _TIME.fullmatch(words)
    if not found or not (found["minute"] or found["half"]):
        raise ValueError(words)
    hour, minute, second = (int(found[n] or 0) for n in ("hour", "minute", "second"))
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(words)
        hour = hour % 12 + (12 if found["half"].startswith("p") else 0)
    name, rest = found["day"], found["rest"].split()
    if rest and not name and _is_day(rest[-1]):
        name = rest.pop()
    zone = _zone(" ".join(rest))
    next_day = (hour, minute, second) == (24, 0, 0)
    of_day = datetime.time(0 if next_day else hour, minute, second, tzinfo=zone)
    today = datetime.datetime.fromtimestamp(now, zone).date()
    days = (day + datetime.timedelta(next_day) for day in _days(name, today))
    moments = [datetime.datetime.combine(day, of_day).timestamp() for day in days]
    return next((each for each in moments if each > now), moments[-1])


def _zone(name: str) -> datetime.tzinfo | None:
    """Return the time zone, or None for this machine's."""
    if name in ("z", "utc", "gmt"):
        return datetime.UTC
    if not name or name in map(str.lower, time.tzname):
        return None
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups("0")
        ahead = datetime.timedelta(hours=int(hours), minutes=int(minutes))
        return datetime.timezone(ahead if sign == "+" else -ahead)
    # An abbreviation such as CST means several zones.
    known = {each.lower(): each for each in zoneinfo.available_timezones()}
    if "/" in name and name in known:
        return zoneinfo.ZoneInfo(known[name])
    raise _Unclear("ends in no time zone such as UTC, +02:00 or Europe/Berlin")


def _is_day(name: str) -> bool:
    try:
        return bool(_days(name, datetime.date.min))
    except ValueError:
        return False


def _days(name: str | None, today: datetime.date) -> list[datetime.date]:
    """Return the days that the name can mean, in order, or raise ValueError."""
    week = [today + datetime.timedelta(days) for days in range(8)]
    if name is None or name == "tonight":
        return week[:2]
    if name in ("today", "tomorrow"):
        return [week[name == "tomorrow"]]
    if len(name) >= 3 and (
        days := [day for day in week if _WEEKDAYS[day.weekday()].startswith(name)]
    ):
        return days
    return [datetime.date.fromisoformat(name)]
