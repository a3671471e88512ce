"""The chaos benchmark's checker finds needless and missed restarts, and only those."""

import time
from types import SimpleNamespace

import pytest

from tools.benchmarks.boot_watch import BootWatch
from tools.benchmarks.faults import Outage
from tools.benchmarks.restart_audit import (
    Boot,
    Cause,
    missed_restarts,
    needless_restarts,
)
from tools.labcloud.waiting import until

FIRST, SECOND, THIRD = Boot(0, 100), Boot(130, 200), Boot(205, 300)
CRASH = Cause("a", 100, 101, needs_restart=True)


def needless(causes, *boots):
    return [boot for _, boot in needless_restarts({"a": boots, "b": [FIRST]}, causes)]


def test_a_restart_after_a_crash_is_no_fault():
    assert needless([CRASH], FIRST, SECOND) == []
    assert missed_restarts({"a": [FIRST, SECOND]}, [CRASH], 60) == []


@pytest.mark.parametrize(
    "causes",
    [[], [CRASH._replace(server="b")], [Cause("a", 40, 90)], [Cause("a", 140, 150)]],
    ids=["no fault", "another guest's", "one that it survived", "a later one"],
)
def test_the_restart_of_a_healthy_guest_is_needless(causes):
    assert needless(causes, FIRST, SECOND) == [SECOND]


def test_one_outage_explains_one_restart():
    assert needless([Cause("a", 99, 250)], FIRST, SECOND, THIRD) == [THIRD]


def test_a_guest_that_was_shut_down_may_boot_only_when_its_owner_starts_it():
    assert needless([Cause("a", 125, 126)], FIRST, SECOND) == []
    assert needless([Cause("a", 135, 136)], FIRST, SECOND) == [SECOND]


@pytest.mark.parametrize("boots", [[FIRST], [FIRST, THIRD]], ids=["never", "too late"])
def test_a_crashed_guest_that_is_not_brought_back_is_a_fault(boots):
    assert missed_restarts({"a": boots}, [CRASH, Cause("a", 99, 250)], 60) == [CRASH]


@pytest.mark.parametrize(
    ("kind", "cuts", "evacuations", "expected"),
    [
        ("kill", [], [120], []),
        ("freeze", [110], [120], []),
        ("freeze", [], [], [SECOND]),
        ("freeze", [129], [], [SECOND]),
        ("clean_reboot", [], [20], []),
        ("clean_reboot", [110], [], [SECOND]),
        ("clean_reboot", [], [120], [SECOND]),
    ],
)
def test_which_outages_of_its_host_explain_a_restart(kind, cuts, evacuations, expected):
    outage = Outage("host1", kind, {"a"}, began=99, ended=125)
    assert needless(outage.causes(cuts, evacuations), FIRST, SECOND) == expected


def test_the_watch_tells_boots_apart_and_notes_when_each_last_printed():
    console = SimpleNamespace(output={"one": 1})
    with BootWatch(["a"], lambda _: console.output) as watch:
        until(lambda: watch.boots("a"), "a boot", timeout=20)
        console.output = {"one": 2}
        until(lambda: any(b.last > b.first for b in watch.boots("a")), "output", 20)
        reset = time.time()
        console.output = {"one": 2, "two": 1}
        until(lambda: len(watch.boots("a")) == 2, "the second boot", timeout=20)
    old, new = watch.boots("a")
    assert old.last <= reset <= new.first
