import pytest

from nova_uniserver.policy import priority_audit
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.priority_audit import Flavor

RULES = PrioritySettings(2, 2, {}, frozenset(), frozenset())


def findings(specs):
    return list(priority_audit.bad_flavors([Flavor("db", specs)], RULES))


@pytest.mark.parametrize(
    "spec",
    [
        *("uniserver:priority=high", "uniserver:priority=4", "uniserver:priority="),
        *("uniserver:priority=1.0", "uniserver:priorty=1", "uniserver:prio=1"),
        *("UniServer:Priority=1", "univserver:priority=1", "uniserver:priority =1"),
        *("uniserver_priority=1", "uniserver.priority=1", "uniserver=priority:1"),
        *("hw:uniserver:priority=1", "nova_uniserver:priority=1"),
        *("priority=high", "priority=3", "Priorty=3"),
    ],
)
def test_a_spec_that_was_meant_for_us_is_found(spec):
    key, value = spec.split("=")
    assert [each.key for each in findings({key: value})] == [
        ("flavor", "db", key, value)
    ]


@pytest.mark.parametrize(
    "specs",
    [
        {"uniserver:priority": "0"},
        {"uniserver:notices": "true", "uniserver:notice_seconds": "60"},
        {"uniserver:priority": "3", "priority": "gold"},
        {"acme:priority": "high", "hw:cpu_realtime_priority": "1"},
        {"server:priority": "1", "universe:size": "1", "io_priority_class": "1"},
        {"io_priority": "1", "cpu_priority": "1", "os:priority": "1"},
        {"aggregate_instance_extra_specs:priority": "high"},
        {"aggregate_instance_extra_specs:uniserver_priority": "1", "uniserver": "yes"},
        {"trait:CUSTOM_UNISERVER_EXTENDED": "forbidden"},
    ],
)
def test_the_specs_of_others_are_left_alone(specs):
    assert findings(specs) == []


def test_a_flavors_id_in_the_place_of_its_name_is_explained():
    rules = PrioritySettings(2, 2, {}, frozenset({"42"}), frozenset())
    (found,) = priority_audit.unknown_flavors([Flavor("db", {}, "42")], (), rules)
    assert "'db'" in found.remedy


def test_a_difference_is_the_same_one_while_hosts_change_sides():
    def differences(*values):
        services = {f"host {n}": {"option": v} for n, v in enumerate(values)}
        return list(priority_audit.differences({"old": {}, **services}))

    assert differences("1", "1") == []
    assert differences("1", "2", "2") == differences("2", "1", "1") != []
