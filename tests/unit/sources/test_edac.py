import collections
import json
import os
import random
import shutil

import pytest

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.sources.base import Cursor, NothingToRead, SourceError
from nova_uniserver.sources.edac import EdacSource
from tests.unit.sources.sysfs import Sysfs

TOP = 2**32
CE, UE = "memory corrected", "memory uncorrected"


class Watcher:
    """Polls as the service does, with the cursor passing through JSON."""

    def __init__(self, sysfs: Sysfs) -> None:
        self.settings = SourceSettings(("edac",), sysfs.root, 1)
        self.cursor: Cursor | None = None
        self.restart()
        assert self.poll() == {}

    def restart(self) -> None:
        self.source = EdacSource(self.settings)

    def poll(self) -> dict[str, int]:
        reading = self.source.read(self.cursor, 0)
        self.cursor = json.loads(json.dumps(reading.cursor))
        self.faults = reading.faults
        sums = collections.Counter[str]()
        for each in reading.errors:
            sums[f"{each.component} {each.severity}"] += each.count
        return dict(sums)


def test_millions_at_first_sight_are_a_baseline(sysfs: Sysfs) -> None:
    sysfs.controller(ce=7_000_000, ue=3)
    watcher = Watcher(sysfs)
    sysfs.controller(ce=7_000_002, ue=3)
    assert watcher.poll() == {CE: 2}
    assert watcher.poll() == {}


def test_errors_shown_at_several_levels_count_once(sysfs: Sysfs) -> None:
    for step in (0, 1):
        sysfs.controller(0, ce=10 * step, ue=step)
        sysfs.controller(12, ce=5 * step)
        sysfs.cache(ce=4 * step)
        sysfs.cache("l2c0/l2c00/l2c2", ce=2 * step, ue=3 * step)
        if not step:
            (sysfs.edac / "cpu/device").symlink_to(sysfs.edac / "l2c0")
            watcher = Watcher(sysfs)
    assert watcher.poll() == {CE: 15, UE: 1, "cpu corrected": 6, "cpu uncorrected": 3}
    assert not watcher.faults


def test_cursor_rests_while_only_time_passes(sysfs: Sysfs) -> None:
    sysfs.controller(ce=4, age=10)
    sysfs.cache(ce=1)
    watcher = Watcher(sysfs)
    before = watcher.cursor
    sysfs.controller(ce=4, age=99_999)
    watcher.poll()
    assert watcher.cursor == before


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "age", "expected"),
    [
        pytest.param(TOP - 3, 4, 1010, {CE: 7}, id="wrap"),
        pytest.param(TOP - 3, 4, 5, {CE: 4}, id="reset near the top"),
        pytest.param(50, 3, 5, {CE: 3}, id="reset"),
        pytest.param(50, 50, 5, {CE: 50}, id="reset and as many again"),
        pytest.param(50, 60, 5, {CE: 60}, id="reset and more than before"),
        pytest.param(50, 3, 1010, {}, id="fall without evidence"),
    ],
)
def test_wraps_and_resets_are_told_apart(
    sysfs: Sysfs,
    before: int,
    after: int,
    age: int,
    expected: dict[str, int],
    restart: bool,
) -> None:
    sysfs.controller(ce=before, age=1000)
    watcher = Watcher(sysfs)
    sysfs.controller(ce=after, age=age)
    if restart:
        watcher.restart()
    assert watcher.poll() == expected
    sysfs.controller(ce=after + 1, age=age + 10)
    assert watcher.poll() == {CE: 1}


def test_reset_is_seen_although_the_cursor_holds_an_early_age(sysfs: Sysfs) -> None:
    sysfs.controller(ce=50, age=1)
    watcher = Watcher(sysfs)
    sysfs.controller(ce=50, age=5000)
    watcher.poll()
    sysfs.controller(ce=3, age=8)
    assert watcher.poll() == {CE: 3}


def test_cache_counter_that_falls_takes_a_new_baseline(sysfs: Sysfs) -> None:
    sysfs.controller()
    sysfs.cache(ce=TOP - 1)
    watcher = Watcher(sysfs)
    sysfs.cache(ce=2)
    assert watcher.poll() == {}
    sysfs.cache(ce=3)
    assert watcher.poll() == {"cpu corrected": 1}


def test_reset_while_the_age_is_unreadable_repeats_nothing(sysfs: Sysfs) -> None:
    sysfs.controller(ce=50)
    watcher = Watcher(sysfs)
    sysfs.write("mc/mc0/seconds_since_reset", "?")
    for count, expected in ((0, {}), (9, {CE: 9})):
        sysfs.write("mc/mc0/ce_count", count)
        assert watcher.poll() == expected
    assert len(watcher.faults) == 1
    sysfs.controller(ce=9, age=30)
    assert watcher.poll() == {}


def test_controller_that_appears_later_starts_from_a_baseline(sysfs: Sysfs) -> None:
    sysfs.controller(0)
    watcher = Watcher(sysfs)
    sysfs.controller(1, ce=900)
    assert watcher.poll() == {}


def test_controller_that_vanishes_is_a_fault_until_it_returns(sysfs: Sysfs) -> None:
    sysfs.controller(0)
    sysfs.controller(1, ce=900)
    watcher = Watcher(sysfs)
    shutil.rmtree(sysfs.edac / "mc/mc1")
    assert watcher.poll() == {}
    assert watcher.faults[0].endswith("mc1/ce_count: is gone")
    sysfs.controller(1, ce=2, age=3)
    assert watcher.poll() == {CE: 2}
    assert not watcher.faults


@pytest.mark.parametrize(
    "text",
    ["", "x", -(2**31) - 1, "--5", "1.5", "1 2", "1_0", "0x10", "²", TOP, "9" * 5000],
)
def test_bad_counter_is_a_fault_and_the_others_go_on(
    sysfs: Sysfs, text: object
) -> None:
    sysfs.controller(ce=10)
    watcher = Watcher(sysfs)
    sysfs.controller(ue=1)
    sysfs.write("mc/mc0/ce_count", text)
    assert watcher.poll() == {UE: 1}
    (fault,) = watcher.faults
    assert fault.startswith(f"{sysfs.edac}/mc/mc0/ce_count: ")
    sysfs.controller(ce=12, ue=1)
    assert watcher.poll() == {CE: 2}


def test_a_count_that_an_old_kernel_prints_as_negative_goes_on(sysfs: Sysfs) -> None:
    sysfs.write("mc/mc0/seconds_since_reset", 1000)
    sysfs.dimm("DIMM_A1", 2**31 - 2)
    watcher = Watcher(sysfs)
    for count, new in ((-(2**31), 2), (-1, 2**31 - 1), (3, 4)):
        sysfs.dimm("DIMM_A1", count)
        assert (watcher.poll(), watcher.faults) == ({CE: new}, [])
    sysfs.dimm("DIMM_A1", -5)
    assert {e.part: e.count for e in watcher.source.totals() if e.count} == {
        "DIMM_A1": TOP - 5
    }


def test_pipe_in_place_of_a_counter_does_not_block(sysfs: Sysfs) -> None:
    sysfs.write("mc/mc0/ue_count", 0)
    os.mkfifo(sysfs.edac / "mc/mc0/ce_count")
    assert Watcher(sysfs).faults[0].endswith("is not a regular file")


def test_no_readable_memory_counter_means_the_source_fails(sysfs: Sysfs) -> None:
    sysfs.cache()
    (sysfs.edac / "mc/mc0").mkdir(parents=True)
    with pytest.raises(SourceError, match="mc0/ce_count: cannot be read"):
        Watcher(sysfs)


def test_caches_without_a_controller_are_not_enough(sysfs: Sysfs) -> None:
    sysfs.cache()
    sysfs.write("mc/power/control", "auto")
    with pytest.raises(NothingToRead, match="no memory controller"):
        Watcher(sysfs)


@pytest.mark.parametrize("seed", range(5))
def test_outages_restarts_and_a_wrap_lose_and_invent_nothing(
    sysfs: Sysfs, seed: int
) -> None:
    rng = random.Random(seed)
    start, happened, reported = TOP - 100, 0, 0
    sysfs.controller(ce=start, age=0)
    watcher = Watcher(sysfs)
    for age in range(1, 61):
        happened += rng.choice([0, 0, 1, 30])
        sysfs.controller(ce=(start + happened) % TOP, age=age)
        if age < 60 and rng.random() < 0.3:
            (sysfs.edac / "mc/mc0/ce_count").unlink()
        if rng.random() < 0.2:
            watcher.restart()
        reported += watcher.poll().get(CE, 0)
    assert reported == happened > 100
