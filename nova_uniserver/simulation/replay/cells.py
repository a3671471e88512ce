"""Reads the cells of an error log. A ValueError says what is wrong with one."""

import datetime
import functools
import itertools
import re
import unicodedata

from dateutil import parser  # type: ignore[import-untyped, unused-ignore]

from nova_uniserver.policy.errors import Severity

MAX_COUNT = 10**12
_YEAR_10000 = 253_402_300_800
_USE_ISO = "write epoch seconds or ISO 8601, such as 2024-02-01T13:30:00Z"

_SEVERITIES = {
    **{severity.value: severity for severity in Severity},
    "ce": Severity.CORRECTED,
    "correctable": Severity.CORRECTED,
    "ue": Severity.UNCORRECTED,
    "uncorrectable": Severity.UNCORRECTED,
}
_PLAIN = re.compile(r"\+?(?P<whole>\d+)(?:[.,](?P<part>\d*))?")
_GROUPED = re.compile(
    r"\+?(?P<whole>\d{1,3}(?P<mark>[.,'\u2019\s])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<part>\d*))?"
)
_THOUSANDS_OR_DECIMALS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
_SCIENTIFIC = re.compile(r"\d+(?:[.,](?P<part>\d*))?[eE](?P<power>[+-]?\d{1,3})")
# Both date parsers would take the minutes of 13.30 for a fraction.
_DOTTED_CLOCK = re.compile(r"\d,?[ T]+\d\d?[.,]\d\d(?!\d)")
# dateutil would read UTC+2 as POSIX does, two hours west.
_UTC_BEFORE_OFFSET = re.compile(r"(?:UTC|GMT)\s*(?=[+-]\d)")


def host(text: str) -> str:
    if text.startswith("#") or not text.isprintable():
        raise ValueError("is not the name of a host")
    return unicodedata.normalize("NFC", text)


def severity(text: str) -> Severity:
    try:
        return _SEVERITIES[text.lower()]
    except KeyError:
        raise ValueError(f"is not one of {', '.join(Severity)}") from None


def count(text: str) -> int:
    number = _number(text)
    if number is None or not number.is_integer() or number > MAX_COUNT:
        raise ValueError(f"is not a whole number from 0 to {MAX_COUNT:,}")
    return int(number)


@functools.lru_cache(maxsize=1024)
def time(text: str) -> float:
    """Return epoch seconds. A date without a zone is in UTC."""
    number = _number(text)
    if number is None:
        moment = _date(text)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    if number >= _YEAR_10000:
        raise ValueError(f"is too large for seconds; {_USE_ISO}")
    return number


def _number(text: str) -> float | None:
    if match := _SCIENTIFIC.fullmatch(text):
        if len(match["part"] or "") >= int(match["power"]):
            # Every digit down to the units is there.
            return float(text.replace(",", "."))
        raise ValueError(
            "is in scientific notation, which has lost digits; "
            "format the column as a plain number and save it again"
        )
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ValueError("may have thousands or decimals; write the digits alone")
    if match := _PLAIN.fullmatch(text) or _GROUPED.fullmatch(text):
        whole = re.sub(r"\D", "", match["whole"])
        return float(f"{whole}.{match['part'] or 0}")
    return None


def _date(text: str) -> datetime.datetime:
    text = " ".join(text.upper().replace(".M.", "M").split())
    text = _UTC_BEFORE_OFFSET.sub("", text)
    if _DOTTED_CLOCK.search(text):
        raise ValueError(f"has no colon in its time of day; {_USE_ISO}")
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        readings = _readings(text)
    if len(readings) > 1:
        raise ValueError(f"is ambiguous or incomplete; {_USE_ISO}")
    return readings.pop()


def _readings(text: str) -> set[datetime.datetime]:
    """Return every moment that the text could mean.

    dateutil guesses the order of the fields and fills in missing ones, so it is
    called with each order and with two different fillings.
    """
    orders = [(False, True)]
    if not re.match(r"\d{4}\D", text):
        orders = [(False, False), (True, False), (False, True)]
    fillings = (datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 2))
    try:
        return {
            parser.parse(
                text, default=filling, dayfirst=day, yearfirst=year, tzinfos=_zone
            )
            for (day, year), filling in itertools.product(orders, fillings)
        }
    except LookupError:
        raise ValueError(f"names a time zone, not its offset; {_USE_ISO}") from None
    except (ValueError, ArithmeticError):
        raise ValueError(f"is not a date; {_USE_ISO}") from None


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo | None:
    if offset is not None:
        return datetime.timezone(datetime.timedelta(seconds=offset))
    if name:
        # CST, IST and many more stand for several zones.
        raise LookupError(name)
    return None
