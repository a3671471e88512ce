import collections
import dataclasses
import json
from pathlib import Path

import pytest
from scipy import stats

from nova_uniserver.conf.injector import InjectorSettings
from nova_uniserver.policy.health import injection
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.sources import injector
from nova_uniserver.sources.base import Cursor, SourceError

SETTINGS = InjectorSettings(
    values_file=Path(),
    interval=10,
    probabilities=(1, 0, 0),
    nominal_threshold=0.9,
    extended_threshold=0.5,
    seed=0,
)
MIXED = dataclasses.replace(SETTINGS, probabilities=(0.5, 0.3, 0.2))


class Host:
    """Starts an injector at time 0, and polls it as the service does."""

    def __init__(
        self, folder: Path, values: list[float], settings: InjectorSettings = SETTINGS
    ) -> None:
        self.file = folder / "values"
        self.write(values)
        self.settings = dataclasses.replace(settings, values_file=self.file)
        self.margins = Margins.NOMINAL
        self.cursor: Cursor | None = None
        self.restart()
        assert self.poll(0) == [0]

    def write(self, values: list[float]) -> None:
        self.file.write_text("".join(f"{value}\n" for value in values))

    def restart(self) -> None:
        self.source = injector.InjectorSource(self.settings, lambda: self.margins)

    def poll(self, *times: float) -> list[int]:
        counts = []
        for now in times:
            reading = self.source.read(self.cursor, now)
            self.cursor = json.loads(json.dumps(reading.cursor))
            counts.append(sum(error.count for error in reading.errors))
        return counts


def test_one_value_is_taken_per_interval(tmp_path: Path) -> None:
    host = Host(tmp_path, [1, 0, 1, 1])
    assert host.poll(9, 10, 19, 20, 31, 39, 40) == [0, 1, 0, 0, 1, 0, 1]
    (total,) = host.source.totals()
    assert dataclasses.astuple(total) == ("memory", "corrected", 3, "", None)


def test_threshold_follows_the_margins_of_the_moment(tmp_path: Path) -> None:
    host = Host(tmp_path, [0.89, 0.9, 0.49, 0.5])
    assert host.poll(10, 20) == [0, 1]
    host.margins = Margins.EXTENDED
    assert host.poll(30, 40) == [0, 1]


def test_sizes_of_injections_follow_the_probabilities() -> None:
    sizes = collections.Counter(
        injection.errors_for(MIXED, Margins.NOMINAL, 1, index) for index in range(5000)
    )
    seen = [sizes[1], sizes[2], sizes[3]]
    assert stats.chisquare(seen, [2500, 1500, 1000]).pvalue > 0.01
    assert stats.chisquare(seen, [2300, 1600, 1100]).pvalue < 1e-4


def test_restarts_and_slow_polls_do_not_change_the_errors(tmp_path: Path) -> None:
    times = range(10, 410, 10)
    steady = Host(tmp_path, [1] * 40, MIXED).poll(*times)
    host = Host(tmp_path, [1] * 40, MIXED)
    for first in range(0, 40, 4):
        host.restart()
        assert host.poll(times[first + 3]) == [sum(steady[first : first + 4])]
    reseeded = dataclasses.replace(MIXED, seed=1)
    assert Host(tmp_path, [1] * 40, reseeded).poll(*times) != steady


def test_long_gap_is_caught_up_only_so_far(tmp_path: Path) -> None:
    host = Host(tmp_path, [1] * (3 * injector.MAX_CATCH_UP))
    assert host.poll(1e9, 1e9 + 1, 1e9 + 10) == [injector.MAX_CATCH_UP, 0, 1]


def test_clock_set_back_does_not_stall_the_timer(tmp_path: Path) -> None:
    assert Host(tmp_path, [1] * 9).poll(10, -5000, -4990) == [1, 0, 1]


def test_cursor_rests_at_the_end_of_the_file(tmp_path: Path) -> None:
    host = Host(tmp_path, [1, 1])
    assert host.poll(100) == [2]
    before = host.cursor
    assert host.poll(200, 9000) == [0, 0]
    assert host.cursor == before


@pytest.mark.parametrize("first", [[], [1]])
def test_values_appended_after_a_wait_come_one_by_one(
    tmp_path: Path, first: list[float]
) -> None:
    host = Host(tmp_path, first)
    host.poll(10)
    host.write([*first, 1, 1])
    host.restart()
    assert host.poll(1000, 1005, 1010, 2000) == [1, 0, 1, 0]


def test_values_appended_midway_keep_the_beat(tmp_path: Path) -> None:
    host = Host(tmp_path, [1, 1])
    host.poll(10)
    host.write([1, 1, 1, 1])
    assert host.poll(30, 1000) == [2, 1]


@pytest.mark.parametrize("length", [1, 2, 3])
def test_replaced_file_is_read_from_its_top(tmp_path: Path, length: int) -> None:
    host = Host(tmp_path, [0, 0])
    host.poll(20)
    host.write([1] * length)
    assert sum(host.poll(30, 1000)) == length


def test_file_seen_empty_during_a_rewrite_repeats_nothing(tmp_path: Path) -> None:
    host = Host(tmp_path, [1, 1])
    host.poll(20)
    host.write([])
    assert host.poll(30) == [0]
    host.write([1, 1, 1])
    assert host.poll(40, 1000) == [1, 0]


def test_file_that_turns_bad_is_a_fault_until_mended(tmp_path: Path) -> None:
    host = Host(tmp_path, [1, 1])
    host.write([1, 7])
    for now in (10, 20):
        with pytest.raises(SourceError, match="line 2: '7' is not between 0 and 1"):
            host.poll(now)
    host.write([1, 1])
    assert host.poll(30) == [2]
