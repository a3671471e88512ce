"""Parses the cells of a CSV log. A ValueError completes a sentence about the cell."""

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
    "fatal": Severity.UNCORRECTED,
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

_HEXADECIMAL = re.compile(r"0[xX][0-9a-fA-F]+")
# How databases, spreadsheets and the kernel write that a value is not known.
_UNKNOWN = {"", "-", "-1", "?", "n/a", "#n/a", "na", "nan", "none", "null", "unknown"}


def parse_host(text: str) -> str:
    if text.startswith("#") or not text.isprintable():
        raise ValueError("is not the name of a host")
    return unicodedata.normalize("NFC", text)


def parse_severity(text: str) -> Severity:
    try:
        return _SEVERITIES[text.lower()]
    except KeyError:
        raise ValueError(f"is not one of {', '.join(Severity)}, fatal") from None


def parse_count(text: str) -> int:
    number = _number(text)
    if number is None or not number.is_integer() or number > MAX_COUNT:
        raise ValueError(f"is not a whole number from 0 to {MAX_COUNT:,}")
    return int(number)


def parse_label(text: str) -> str:
    """Return the name of a part or a bank, which is empty if it is not known."""
    return "" if text.lower() in _UNKNOWN else " ".join(text.split())


def parse_position(text: str) -> int | None:
    """Return a row, a column or an address, or None if it is not known."""
    if text.lower() in _UNKNOWN:
        return None
    # 1,200 is whole only with thousands, but 1,000 is whole in both readings.
    if _THOUSANDS_OR_DECIMALS.fullmatch(text) and not text.endswith("000"):
        text = re.sub(r"\D", "", text)
    if _HEXADECIMAL.fullmatch(text):
        number = int(text, 16)
    elif text.isdecimal() and len(text) <= 40:
        number = int(text)
    elif (value := _number(text)) is not None and value.is_integer() and value < 2**53:
        number = int(value)
    else:
        raise ValueError("is not a whole number in decimal, or in hexadecimal with 0x")
    if number >= 2**64:
        raise ValueError("has more than 64 bits")
    return number


@functools.lru_cache(maxsize=1024)
def parse_time(text: str) -> float:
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
