import datetime
import time

import pytest

from nova_uniserver.cli import deadline
from nova_uniserver.exception import BadInput


def utc(text):
    return datetime.datetime.fromisoformat(f"{text}Z").timestamp()


# A Friday, at 15:00 in the zone below. Its clocks go forward on the Sunday.
NOW = utc("2027-03-26T14:00")


@pytest.fixture(autouse=True)
def _central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("90m", "03-26T15:30"),
        ("2h30m", "03-26T16:30"),
        ("+1.5H", "03-26T15:30"),
        ("in 2 hours and 5 minutes", "03-26T16:05"),
        ("1h30", "03-26T15:30"),
        ("1,5 h", "03-26T15:30"),
        ("within an hour", "03-26T15:00"),
        ("half an hour", "03-26T14:30"),
        ("PT2H30M", "03-26T16:30"),
        ("P1DT1H", "03-27T15:00"),
        ("18:00", "03-26T17:00"),
        ("18.30", "03-26T17:30"),
        ("6 p.m.", "03-26T17:00"),
        ("18:00 CET", "03-26T17:00"),
        ("18:00 GMT+2", "03-26T16:00"),
        ("18:00 America/New_York tomorrow", "03-27T22:00"),
        ("6:00", "03-27T05:00"),
        ("6pm", "03-26T17:00"),
        ("12:30 AM", "03-26T23:30"),
        ("noon", "03-27T11:00"),
        ("midnight", "03-26T23:00"),
        ("18:00 UTC", "03-26T18:00"),
        ("tomorrow at 6pm", "03-27T17:00"),
        ("6pm tomorrow", "03-27T17:00"),
        ("Friday 18:00", "03-26T17:00"),
        ("fri 06:00", "04-02T04:00"),
        ("2027-03-28 06:00", "03-28T04:00"),
        ("2027-03-28T06:00:00Z", "03-28T06:00"),
        ("2027-03-28T06:00-05:00", "03-28T11:00"),
    ],
)
def test_a_deadline_as_people_type_it(text, meant):
    assert deadline.moment("--by", text, NOW) == utc(f"2027-{meant}")


@pytest.mark.parametrize(
    "text",
    [
        *("", "6", "soon", "0s", "-2h", "2 months", "25:00", "13pm", "100d"),
        *("today 06:00", "2027-02-30 06:00", "2020-01-01 06:00", "P1M"),
        *("18:00 PST", "someday 18:00", "9999-12-31 24:00", "18:00+99"),
    ],
)
def test_an_unclear_or_past_deadline_is_refused(text):
    with pytest.raises(BadInput, match="--by"):
        deadline.moment("--by", text, NOW)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("90", "no unit"),
        ("friday", "no time of day"),
        ("2027-03-28", "no time of day"),
        ("18:00 PST", "time zone"),
        ("today 06:00", "passed"),
    ],
)
def test_a_refusal_names_the_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        deadline.moment("--by", text, NOW)


@pytest.mark.parametrize("text", ["06:00", "0s", "5"])
def test_a_timeout_is_a_duration(text):
    assert deadline.duration("--timeout", "1h 30min") == 5400
    with pytest.raises(BadInput, match="--timeout"):
        deadline.duration("--timeout", text)
