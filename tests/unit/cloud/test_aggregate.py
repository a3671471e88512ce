"""Marks of format 1 in aggregates, which every later release must read."""

import types

from nova_uniserver.cloud.marks import aggregate
from nova_uniserver.cloud.marks.aggregate import (
    Confirmation,
    FenceCount,
    Marks,
    MarkStore,
    Order,
    Rack,
    RecoveryRecord,
    Trust,
    Until,
)

FORMAT_1 = {
    "uniserver:pause:": '{"format":1,"until":1800000000.5}',
    "uniserver:order:a": '{"format":1,"stamp":"2027-01-15T08:00:00",'
    '"confirm_off":true}',
    "uniserver:recovery:a": '{"format":1,"service":"s","since":1800000000.5,'
    '"stage":"off","ordered":true,"vouched":false,"forced":true}',
    "uniserver:fence:a:1800000000": '{"format":2,"time":1800000000,'
    '"event":"rack r1","more":1}',
    "uniserver:login:": '{"format":1,"user":"u"}',
    "uniserver:trust:a": '{"format":1,"devices":["0f3c"]}',
    "uniserver:confirmed:a": '{"format":1,"until":1800003600}',
    "uniserver:settings:recovery:0": "{}",
}
RACK = {"rack": "", "uniserver:quarantine": '{"format":1,"until":9800000000.5}'}


def test_marks_of_format_1_open_whole():
    aggregates = [
        {"id": 1, "name": "uniserver", "hosts": [], "metadata": FORMAT_1},
        {"id": 2, "name": "r1", "hosts": ["a"], "metadata": RACK},
    ]
    api = types.SimpleNamespace(call=lambda *_: {"aggregates": aggregates})
    assert MarkStore(api, "rack").read() == Marks(
        {"": Until(1800000000.5)},
        {"a": Order("2027-01-15T08:00:00", confirm_off=True)},
        {"a": RecoveryRecord("s", 1800000000.5, "off", True, False, True)},
        {"a:1800000000": FenceCount(1800000000, "rack r1")},
        {"a": Rack(2, "r1", Until(9800000000.5))},
        user="u",
        trust={"a": Trust(("0f3c",))},
        settings={"uniserver:settings:recovery:0": "{}"},
        confirmations={"a": Confirmation(1800003600)},
    )


def test_a_host_is_paused_until_the_later_of_its_own_pause_and_the_fleets():
    pauses = {"": Until(20), "a": Until(30), "b": Until(15)}

    def ends(now):
        marks = Marks(pauses, {}, {}, {}, {}, read_at=now)
        return [marks.paused_until(host) for host in "abc"]

    assert [ends(10), ends(20), ends(30)] == [
        [30, 20, 20],
        [30, None, None],
        [None, None, None],
    ]


def test_a_quarantine_expires_and_a_mangled_one_is_none():
    assert aggregate.quarantined(RACK)
    for text in ('{"format":1,"until":5}', "yes", '{"until":"soon"}', "[]"):
        assert not aggregate.quarantined({"uniserver:quarantine": text})


def test_a_mangled_mark_stops_only_its_own_host():
    metadata = {"uniserver:recovery:a": "{", "uniserver:fence:b:1": '{"time":"x"}'}
    own = {"id": 1, "name": "uniserver", "hosts": [], "metadata": metadata}
    marks = MarkStore(
        types.SimpleNamespace(call=lambda *_: {"aggregates": [own]})
    ).read()
    assert [marks.paused("a"), marks.paused("b"), marks.paused()] == [
        True,
        False,
        False,
    ]
    assert marks.unreadable == tuple(metadata)
