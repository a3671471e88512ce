import pytest

from nova_uniserver.sources.base import Cursor, SourceError
from nova_uniserver.sources.hypervisor import HypervisorSource


def row(count: object, component: object = "memory") -> dict[str, object]:
    return {"component": component, "severity": "corrected", "count": count}


def news(*answers: object) -> list[dict[str, int]]:
    source = HypervisorSource(iter(answers).__next__)
    cursor: Cursor | None = None
    polls = []
    for _ in answers:
        reading = source.read(cursor, 0)
        cursor = reading.cursor
        polls.append({error.component.value: error.count for error in reading.errors})
    return polls


def test_first_totals_are_a_baseline() -> None:
    assert news([row(500)], [row(503)], [row(503)]) == [{}, {"memory": 3}, {}]


def test_row_missing_from_the_baseline_stood_at_zero() -> None:
    assert news([], [row(2, "cpu")]) == [{}, {"cpu": 2}]


def test_row_left_out_for_a_while_is_not_news_on_its_return() -> None:
    assert news([row(500)], [], [row(501)]) == [{}, {}, {"memory": 1}]


def test_total_that_falls_is_a_new_baseline() -> None:
    assert news([row(500)], [row(4)], [row(5)]) == [{}, {}, {"memory": 1}]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (None, "not a list"),
        ("", "not a list"),
        (row(1), "not a list"),
        ([row(1), 3], "row 2: 3 is not a mapping"),
        ([{"component": "cpu", "count": 1}], "'severity' is missing"),
        ([row(1, "fan")], "'fan' is not a valid Component"),
        ([row(1, [])], "is not a valid Component"),
        ([row(1), row(2)], "two totals"),
        *[([row(bad)], "is not a count") for bad in (-1, 1.5, "3", True, 2**64)],
    ],
)
def test_malformed_answer_is_a_fault(answer: object, cause: str) -> None:
    with pytest.raises(SourceError, match=cause):
        news(answer)


def test_failed_call_is_a_fault() -> None:
    def call() -> object:
        raise ConnectionError("libvirt is down")

    with pytest.raises(SourceError, match="getErrorsUniserver failed: libvirt is down"):
        HypervisorSource(call).totals()
