from pathlib import Path

import pytest

from nova_uniserver.compute.health import state_file
from nova_uniserver.policy.errors import Component
from nova_uniserver.policy.health.history import ErrorHistory
from nova_uniserver.policy.health.model import Health
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.policy.prediction import Sample

FORMAT_1 = Path(__file__).with_name("state-1.json")
RECORD = state_file.StateRecord(
    "0b9e4f0e-5d1c-4f57-9d0b-3f6c1f0a7a11",
    stopped_cleanly=True,
    health=Health(
        State.UNRELIABLE,
        1700000000,
        Cause.UNCORRECTED,
        "it had an uncorrected error (memory)",
        1700604800,
        {Component.MEMORY: ErrorHistory((Sample(1699999000, 3),), 1700000000)},
    ),
    cursors={"edac": {"mc/mc0/ce_count": {"count": 3, "age": 500}}},
)


def test_format_1_opens_whole():
    assert state_file.load(FORMAT_1) == RECORD


def test_a_file_set_aside_is_still_unreadable_to_a_successor(tmp_path):
    path = tmp_path / "host.json"
    path.write_text("{half")
    kept = state_file.set_aside(path, 0)
    with pytest.raises(state_file.UnreadableStateFile):
        state_file.load(path)
    state_file.save(path, RECORD)
    assert kept.read_text() == "{half"


def test_what_is_saved_is_loaded(tmp_path):
    path = state_file.location(tmp_path, "host")
    assert state_file.load(path) is None
    state_file.save(path, RECORD)
    assert state_file.load(path) == RECORD


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version": 1', '"version": 2'),
        ('"unreliable"', '"fine"'),
        ("1700604800.0", "NaN"),
        ("1700604800.0", "1e18"),
        ("1700604800.0", '"soon"'),
        ("1700604800.0", "1" + "0" * 400),
        ("[[1699999000.0, 3]]", "[7]"),
        ('"boot_id"', '"boot"'),
        ('"cursors": {', '"cursors": {"x": 1, '),
        ("{", "\0"),
    ],
)
def test_a_damaged_file_is_unreadable(tmp_path, old, new):
    path = tmp_path / "host.json"
    path.write_text(FORMAT_1.read_text().replace(old, new))
    with pytest.raises(state_file.UnreadableStateFile, match=r"host\.json"):
        state_file.load(path)


def test_a_field_of_a_later_release_and_a_huge_count_are_no_damage(tmp_path):
    path = tmp_path / "host.json"
    text = FORMAT_1.read_text().replace('"state"', '"more": 1, "state"')
    path.write_text(text.replace("0.0, 3]]", f"0.0, {2**64}]]"))
    (sample,) = state_file.load(path).health.histories[Component.MEMORY].samples
    assert sample.errors == 2**64
