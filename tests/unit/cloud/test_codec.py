"""Stored records that another release wrote, or that somebody has damaged."""

import json
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nova_uniserver.cli import output
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.marks.aggregate import MarkStore, Order, RecoveryRecord
from nova_uniserver.policy.lifecycle import State

STATUS = {
    "uniserver_format": "1",
    "uniserver_state": "reliable",
    "uniserver_margins": "nominal",
    "uniserver_blind": "False",
    "uniserver_dry_run": "False",
    "uniserver_store": "rbd:vms",
}
SUMMARY_FORMAT_1 = {
    "status": STATUS,
    "since": 1800000000.5,
    "reason": "it has started",
    "part": "DIMM A1",
    "drill_ends": 1800000900,
    "report_interval": 5,
}
OUT_OF_RANGE = ["1e18", "NaN", "Infinity", "-1e18", "1" + "0" * 400, '"soon"', "true"]
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


def read(metadata):
    own = {"id": 1, "name": "uniserver", "hosts": [], "metadata": metadata}
    return MarkStore(
        types.SimpleNamespace(call=lambda *_: {"aggregates": [own]})
    ).read()


def test_a_mark_may_lack_fields_and_have_others():
    found = read(
        {
            "uniserver:recovery:a": '{"format":1,"service":"s","since":5,"more":[1]}',
            "uniserver:order:a": '{"format":1,"stamp":null}',
        }
    )
    assert found.records == {
        "a": RecoveryRecord("s", 5, "fencing", False, False, False)
    }
    assert found.orders == {"a": Order(None, confirm_off=False)}
    assert not (found.paused("a") or found.unreadable)


def test_only_true_confirms_that_a_host_is_off():
    found = read({"uniserver:order:a": '{"stamp":null,"confirm_off":"no"}'})
    assert (found.orders, found.unreadable) == ({}, ("uniserver:order:a",))


@pytest.mark.parametrize("until", OUT_OF_RANGE)
def test_a_pause_out_of_range_holds_and_can_be_shown(until):
    found = read({"uniserver:pause:a": f'{{"format":1,"until":{until}}}'})
    assert found.paused("a")
    assert found.unreadable == ("uniserver:pause:a",)
    assert output.moment(found.pauses["a"].until) == "9999-12-31T23:59:59Z"


@pytest.mark.parametrize("expires", OUT_OF_RANGE)
def test_a_hold_out_of_range_has_expired_and_still_names_its_victim(expires):
    text = f'{{"taken":5,"expires":{expires},"newcomer":"n","victim":"v"}}'
    assert marks.hold_note("uniserver-hold", text) == marks.HoldNote(5, 0, "n", "v")


def test_a_summary_of_format_1_opens_whole():
    summary = host_summary.read({"uniserver": SUMMARY_FORMAT_1})
    written = json.loads(host_summary.attach(None, summary))["uniserver"]
    assert written == SUMMARY_FORMAT_1 | dict.fromkeys(
        ("announces_stop", "stopped", "drains_groups", "drops_late_requests"), False
    ) | {
        "drained_by_service": False,
        "migratable_aliases": [],
        "boot_id": "",
        "revision": 0,
        "settings": {},
        "status": STATUS | {"uniserver_storage": "ok", "uniserver_suspect": "False"},
        "storage": {
            "lost": [],
            "guests": "unknown",
            "mounted": "",
            "examined": 0,
            "reached": {},
        },
        "reports_no_guests": False,
        "parts": [],
        "crash": "",
        "can_shut_down": False,
        "governed": False,
        "margin_history": {
            "exposed": False,
            "setbacks": 0,
            "recovering": False,
            "nominal_until": 0,
        },
    }


@pytest.mark.parametrize("field", SUMMARY_FORMAT_1)
def test_a_summary_may_lack_a_field_but_not_pass_for_health_without_a_status(field):
    fields = {k: v for k, v in SUMMARY_FORMAT_1.items() if k != field}
    summary = host_summary.read({"uniserver": fields | {"more": 1}})
    assert (summary.status.state is State.RELIABLE) == (field != "status")


@given(st.sampled_from(list(SUMMARY_FORMAT_1)), JSON)
def test_any_value_in_a_summary_can_be_shown(field, value):
    for fields in (SUMMARY_FORMAT_1 | {field: value}, value):
        summary = host_summary.read({"uniserver": fields})
        assert output.moment(summary.since) <= "9999-12-31T23:59:59Z"
        assert output.moment(summary.drill_ends or 0) >= "1970"
        assert isinstance(summary.reason + summary.part + summary.status.store, str)
