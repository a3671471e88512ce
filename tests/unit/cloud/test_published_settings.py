import dataclasses
import time

import pytest

from nova_uniserver import conf
from nova_uniserver.cloud.marks import published_settings
from nova_uniserver.cloud.marks.aggregate import Marks
from nova_uniserver.cloud.marks.published_settings import (
    RECOVERY,
    SCHEDULER,
    Publication,
)
from nova_uniserver.status import settings_in_force

DEFAULT, FLAVORS = "[uniserver] default_priority", "[uniserver] exempt_flavors"
LONG = Publication(SCHEDULER, "Ctl/1", 1000, {FLAVORS: ["gr\u00f6\u00dfe " * 200]})


def stored(*records):
    metadata = {}
    for each in records:
        metadata |= published_settings.changes(metadata, each)
    return {key: text for key, text in metadata.items() if text is not None}


def adopted(tmp_path, lines, *records):
    path = tmp_path / "nova.conf"
    path.write_text(f"[uniserver]\n{lines}\n")
    options = conf.load([str(path)])
    marks = Marks({}, {}, {}, {}, {}, settings=stored(*records))
    settings_in_force.adopt(options, marks)
    return conf.priority.settings(options)


def test_format_1_opens():
    metadata = {
        "uniserver:settings:recovery:1": 'me":5,"values":{"x":1},"more":2}',
        "uniserver:settings:recovery:0": '{"format":1,"role":"recovery","host":"a","ti',
    }
    assert published_settings.read(metadata) == [
        Publication(RECOVERY, "a", 5, {"x": 1})
    ]


def test_long_rules_fit_into_marks_and_shorter_ones_replace_them_whole():
    assert max(map(len, stored(LONG).values())) == 255
    assert published_settings.read(stored(LONG)) == [LONG]
    short = dataclasses.replace(LONG, values={})
    assert stored(LONG, short) == stored(short)


def test_a_record_is_written_again_only_when_it_is_old_or_mangled():
    metadata = stored(LONG)
    assert not published_settings.changes(
        metadata, dataclasses.replace(LONG, time=1100)
    )
    assert published_settings.changes(metadata, dataclasses.replace(LONG, time=1400))
    del metadata["uniserver:settings:scheduler:ctl_1:1"]
    assert published_settings.read(metadata) == []
    assert published_settings.changes(metadata, LONG) == stored(LONG)


def test_only_the_record_of_a_service_long_gone_expires():
    recent = Publication(SCHEDULER, "b", 90_000, {})
    expired = published_settings.expired(stored(LONG, recent), 90_000)
    assert expired == list(stored(LONG))


@pytest.mark.parametrize(
    ("age", "lines", "expected"),
    [(0, "default_priority = 1", 0), (3600, "default_priority = 1", 1), (3600, "", 0)],
)
def test_a_stopped_services_value_replaces_only_a_default(
    tmp_path, age, lines, expected
):
    record = Publication(RECOVERY, "a", int(time.time()) - age, {DEFAULT: 0})
    assert adopted(tmp_path, lines, record).default == expected


def test_values_are_adopted_literally_and_unknown_ones_are_left_out(tmp_path):
    values = {
        FLAVORS: ["a$b"],
        "[uniserver] flavor_priorities": {"c$d": 1},
        DEFAULT: 9,
        "[uniserver] newer": 1,
    }
    rules = adopted(tmp_path, "", Publication(RECOVERY, "a", int(time.time()), values))
    assert (rules.exempt_flavors, rules.by_flavor) == ({"a$b"}, {"c$d": 1})
    assert rules.default == 2
