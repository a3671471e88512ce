import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import pytest

from nova_uniserver.policy.errors import ErrorCount
from nova_uniserver.policy.health.injection import as_errors
from nova_uniserver.sources.base import Cursor, Reading, SourceError
from nova_uniserver.sources.reader import PollResult, Reader

# Only a broken test waits this long.
PATIENCE = 60


class FakeSource:
    """A source with one total, which can be made to hang or fail."""

    def __init__(self, name: str = "a", *, survives_reboot: bool = False) -> None:
        self.name = name
        self.survives_reboot = survives_reboot
        self.total = 100
        self.failure: BaseException | None = None
        self.cursors: list[Cursor | None] = []
        self.entered = threading.Event()
        self.free = threading.Event()
        self.free.set()

    def totals(self) -> Sequence[ErrorCount]:
        return [as_errors(self.total)]

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        total = self.total
        self.cursors.append(cursor)
        self.entered.set()
        self.free.wait()
        if self.failure:
            raise self.failure
        return Reading([as_errors(total - cursor["n"] if cursor else 0)], {"n": total})


def resumed(*sources: FakeSource, timeout: float = PATIENCE) -> Reader:
    cursors = {source.name: {"n": source.total} for source in sources}
    return Reader(sources, cursors, rebooted=False, timeout=timeout)


def count(result: PollResult) -> int:
    return sum(error.count for error in result.errors)


def threads(source: FakeSource) -> list[threading.Thread]:
    name = f"uniserver-source-{source.name}"
    return [thread for thread in threading.enumerate() if thread.name == name]


def poll_until(reader: Reader, name: str, total: int) -> int:
    """The errors of all polls until a cursor gets there, however slow the machine."""
    found = 0
    for _ in range(2000):
        result = reader.read(0)
        found += count(result)
        if result.cursors.get(name) == {"n": total}:
            return found
        for thread in threading.enumerate():
            if thread.name == f"uniserver-source-{name}":
                thread.join(PATIENCE)
    raise AssertionError(f"{name} never reached {total}")


@pytest.mark.usefixtures("patient")
def test_quiet_sources_give_no_rows_and_the_same_cursors() -> None:
    reader = Reader(
        [FakeSource("a"), FakeSource("b")], {}, rebooted=False, timeout=PATIENCE
    )
    quiet = PollResult((), {"a": {"n": 100}, "b": {"n": 100}}, (), blind=False)
    assert [reader.read(0), reader.read(1)] == [quiet, quiet]


@pytest.mark.usefixtures("patient")
def test_errors_of_two_sources_add_up() -> None:
    a, b = FakeSource("a"), FakeSource("b")
    reader = resumed(a, b)
    a.total, b.total = 101, 102
    assert reader.read(0).errors == (as_errors(3),)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize(("rebooted", "expected"), [(False, 11), (True, 1)])
def test_reboot_drops_only_the_cursors_that_it_spoils(
    rebooted: bool, expected: int
) -> None:
    sources = [FakeSource("a"), FakeSource("b", survives_reboot=True)]
    cursors = {"a": {"n": 90}, "b": {"n": 99}, "removed": {"n": 1}}
    result = Reader(sources, cursors, rebooted=rebooted, timeout=PATIENCE).read(0)
    assert count(result) == expected
    assert set(result.cursors) == {"a", "b"}


@pytest.mark.parametrize(
    ("failure", "fault"),
    [
        (SourceError("two\nlines"), "a: two lines"),
        (KeyError("n"), "a: KeyError: 'n'"),
        (SystemExit(3), "a: SystemExit: 3"),
    ],
)
def test_failing_source_is_blind_and_loses_nothing(
    failure: BaseException, fault: str
) -> None:
    source = FakeSource()
    reader = resumed(source)
    source.total, source.failure = 105, failure
    assert reader.read(0) == PollResult((), {"a": {"n": 100}}, (fault,), blind=True)
    source.failure = None
    assert reader.read(1) == PollResult((as_errors(5),), {"a": {"n": 105}}, (), False)


@pytest.mark.usefixtures("patient")
def test_one_working_source_is_enough_to_see() -> None:
    broken = FakeSource("broken")
    broken.failure = SourceError("no")
    result = resumed(broken, FakeSource()).read(0)
    assert (result.blind, result.faults) == (False, ("broken: no",))


def test_host_without_sources_is_blind_and_says_why() -> None:
    assert resumed().read(0) == PollResult(
        (), {}, ("no source is enabled",), blind=True
    )


@pytest.mark.parametrize(
    "reading", [None, Reading([as_errors(-1)], {}), Reading([], {"n": {1}})]
)
def test_plug_in_that_answers_nonsense_is_a_fault(
    monkeypatch: pytest.MonkeyPatch, reading: object
) -> None:
    source = FakeSource()
    monkeypatch.setattr(source, "read", lambda cursor, now: reading)
    result = resumed(source).read(0)
    assert (result.blind, result.errors, len(result.faults)) == (True, (), 1)


def test_thread_that_cannot_start_is_a_fault(monkeypatch: pytest.MonkeyPatch) -> None:
    def refuse(thread: threading.Thread) -> None:
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert resumed(FakeSource()).read(0).faults == ("a: can't start new thread",)


def test_hung_source_holds_one_thread_stops_no_other_and_loses_nothing() -> None:
    hung, other = FakeSource("hung"), FakeSource("other")
    reader = resumed(hung, other, timeout=0.02)
    hung.free.clear()
    hung.total = 103
    for total in range(101, 106):
        other.total = total
        assert poll_until(reader, "other", total) == 1
    assert "hung: no answer within 0.02 s" in reader.read(0).faults
    assert [thread.daemon for thread in threads(hung)] == [True]
    assert hung.entered.wait(PATIENCE)
    hung.total = 107
    hung.free.set()
    assert poll_until(reader, "hung", 107) == 7


def test_a_hung_source_does_not_make_the_others_wait_out_its_timeout() -> None:
    hung, other = FakeSource("hung"), FakeSource("other")
    reader = resumed(hung, other, timeout=3600)
    hung.free.clear()
    other.total = 101
    result = reader.read(0)
    hung.free.set()
    assert (count(result), result.faults) == (1, ())


def test_source_known_to_hang_is_not_waited_for_again(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    source = FakeSource("stuck")
    reader = resumed(source, timeout=0.01)
    source.free.clear()
    assert reader.read(0).blind
    assert source.entered.wait(PATIENCE)
    waits: list[object] = []
    with monkeypatch.context() as patch:
        patch.setattr(threading.Event, "wait", lambda *args: waits.append(args))
        assert reader.read(1).blind
    source.free.set()
    assert waits == []


@pytest.mark.parametrize("lasting", [False, True])
def test_forgetting_skips_old_errors_but_keeps_a_lasting_place(lasting: bool) -> None:
    source = FakeSource(survives_reboot=True)
    source.keeps_its_place = lasting
    reader = resumed(source)
    source.total = 150
    reader.reset_baselines()
    assert count(reader.read(0)) == 0
    assert source.cursors == [{"n": 100} if lasting else None]
    source.total = 151
    assert count(reader.read(1)) == 1


def test_late_answer_from_before_forgetting_is_not_news() -> None:
    source = FakeSource("late")
    reader = resumed(source, timeout=0.01)
    source.free.clear()
    source.total = 150
    reader.read(0)
    assert source.entered.wait(PATIENCE)
    source.total = 160
    reader.reset_baselines()
    source.free.set()
    assert poll_until(reader, "late", 160) == 0


def test_hung_source_is_handled_alike_under_eventlet() -> None:
    script = (
        "import eventlet; eventlet.monkey_patch()\n"
        "from tests.unit.sources import test_reader as t\n"
        "t.test_a_hung_source_does_not_make_the_others_wait_out_its_timeout()\n"
        "t.test_hung_source_holds_one_thread_stops_no_other_and_loses_nothing()\n"
        "t.test_late_answer_from_before_forgetting_is_not_news()\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stderr
