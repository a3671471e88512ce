"""Marks of format 1, which every later release must read."""

import dataclasses
import json

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import HoldNote

NEWCOMER = "0c6e6a3f-6f1b-4c53-8d5e-3a4b7f1d2c90"
VICTIM = "b1f0a9d2-47c8-4e36-9a15-5d8e2c7f6b04"
FORMAT_1 = (
    '{"format":1,"taken":1800000000.5,"expires":1800000540.5,'
    f'"newcomer":"{NEWCOMER}","victim":"{VICTIM}","spare":{{"VCPU":2}}}}'
)
NOTE = HoldNote(1800000000.5, 1800000540.5, NEWCOMER, VICTIM, {"VCPU": 2})


def test_a_hold_of_format_1_opens_whole():
    assert marks.hold_note("uniserver-hold", FORMAT_1) == NOTE
    assert marks.hold_user(NOTE) == FORMAT_1
    assert marks.is_hold_id("756e6976-0000-4000-8000-000000000000")


def test_a_later_format_may_add_fields():
    later = json.loads(FORMAT_1) | {"format": 2, "more": True}
    assert marks.hold_note("uniserver-hold", json.dumps(later)) == NOTE


def test_a_note_counts_only_in_our_project():
    assert marks.hold_note("tenant", FORMAT_1) is None


def test_a_note_too_long_for_placement_loses_only_what_is_spare():
    long = dataclasses.replace(NOTE, spare={"CUSTOM_" + "X" * 200: 1})
    text = marks.hold_user(long)
    assert len(text) <= 255
    assert marks.hold_note("uniserver-hold", text) == dataclasses.replace(
        NOTE, spare={}
    )
