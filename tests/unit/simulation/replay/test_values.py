import pytest

from nova_uniserver.simulation.replay import values

HALF_PAST_FIVE = 1_713_850_200  # 2024-04-23T05:30:00Z


@pytest.mark.parametrize(
    "text",
    [
        "1713850200",
        "1713850200.0",
        "1713850200,00",
        "1,713,850,200",
        "1.713.850.200,00",
        "1\u00a0713\u00a0850\u00a0200",
        "1.713850200E+09",
        "2024-04-23T05:30:00Z",
        "2024-04-23t05:30:00z",
        "20240423T053000Z",
        "2024-04-23 05:30",
        "2024-04-23 5:30",
        "2024-04-23T07:30:00+02:00",
        "2024-04-23 05:30 UTC",
        "2024-04-23 07:30 UTC+2",
        "2024/04/23 05:30",
        "23.04.2024 05:30",
        "23/04/2024 05:30",
        "4/23/2024 5:30 AM",
        "Apr 23, 2024 5:30 a.m.",
        "Tue Apr 23 05:30:00 UTC 2024",
        "Tue, 23 Apr 2024 00:30:00 -0500",
    ],
)
def test_each_spelling_of_one_moment_gives_the_same_time(text: str) -> None:
    assert values.parse_time(text) == HALF_PAST_FIVE


@pytest.mark.parametrize("text", ["2024/4/5", "5 April 2024", "April 5, 2024"])
def test_a_leading_year_or_a_month_name_decides_the_order(text: str) -> None:
    assert values.parse_time(text) == values.parse_time("2024-04-05T00:00:00Z")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("04/05/2024 05:30", "ambiguous"),
        ("04.05.2024", "ambiguous"),
        ("23/04/24 05:30", "ambiguous"),
        ("Apr 23 05:30:00", "incomplete"),
        ("2024-04", "incomplete"),
        ("05:30", "incomplete"),
        ("1.71385E+09", "scientific notation"),
        ("1,71E+09", "scientific notation"),
        ("1713850200000", "too large"),
        ("2024-04-23 05:30 CST", "time zone"),
        ("2024-04-23 05.30", "no colon"),
        ("2024-02-30", "not a date"),
        ("2024-04-23 05:30 +99:00", "not a date"),
        ("nan", "not a date"),
        ("########", "not a date"),
    ],
)
def test_a_time_that_would_need_a_guess_is_refused(text: str, cause: str) -> None:
    with pytest.raises(ValueError, match=cause):
        values.parse_time(text)


@pytest.mark.parametrize(
    "text", ["1200", "1200.0", "1200,00", "1 200", "1,200.00", "1.200E+03"]
)
def test_each_spelling_of_one_count_gives_the_same_count(text: str) -> None:
    assert values.parse_count(text) == 1200


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,200", "thousands or decimals"),
        ("1.000", "thousands or decimals"),
        ("1.2E+03", "scientific notation"),
        ("-1", "whole number"),
        ("2.5", "whole number"),
        ("inf", "whole number"),
        ("9" * 400, "whole number"),
    ],
)
def test_a_count_that_would_need_a_guess_is_refused(text: str, cause: str) -> None:
    with pytest.raises(ValueError, match=cause):
        values.parse_count(text)


def test_both_encodings_of_an_accent_name_the_same_host() -> None:
    assert values.parse_host("cafe\u0301") == values.parse_host("caf\u00e9")
