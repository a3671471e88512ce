import dataclasses
import json

import pytest
from oslo_versionedobjects import base, exception

from nova_uniserver.reporting.events import Event, Kind, ServerFacts
from nova_uniserver.reporting.notifications import EventPayload, ServerLookup, payload

EVENT = Event(Kind.STRANDED, "It stays.", "node7", None, {"part": "A1"}, "no_room")
#: What a consumer of version 1.0 gets for that event.
RELEASED = {
    "nova_object.namespace": "nova_uniserver",
    "nova_object.name": "EventPayload",
    "nova_object.version": "1.0",
    "nova_object.data": {
        "kind": "stranded",
        "alert": True,
        "time": "2024-02-01T00:00:00Z",
        "sentence": "It stays.",
        "host": "node7",
        "server": None,
        "facts": {"part": "A1"},
    },
}


def sent():
    return json.loads(json.dumps(payload(EVENT, 1706745600.75)))


def test_version_1_1_adds_the_reason_and_changes_nothing_else():
    assert sent() == RELEASED | {
        "nova_object.version": "1.1",
        "nova_object.data": RELEASED["nova_object.data"] | {"reason": "no_room"},
    }


def test_a_payload_is_read_back_and_backported():
    read = EventPayload.obj_from_primitive(sent())
    assert (read.reason, read.time.timestamp()) == ("no_room", 1706745600)
    assert read.obj_to_primitive() == sent()
    assert read.obj_to_primitive(target_version="1.0") == RELEASED


def test_a_payload_of_version_1_0_is_read_without_a_reason():
    read = EventPayload.obj_from_primitive(RELEASED)
    assert read.kind == "stranded"
    assert not read.obj_attr_is_set("reason")


@pytest.mark.parametrize("other", [{"version": "2.0"}, {"name": "InstancePayload"}])
def test_another_object_or_major_version_is_refused(other):
    changed = {f"nova_object.{key}": value for key, value in other.items()}
    with pytest.raises(exception.UnsupportedObjectError):
        EventPayload.obj_from_primitive(sent() | changed)


def test_the_registry_that_nova_shares_stays_without_the_payload():
    EventPayload.obj_from_primitive(sent())
    assert "EventPayload" not in base.VersionedObjectRegistry.obj_classes()


def about_a_server(kind, **facts):
    return dataclasses.replace(EVENT, kind=kind, server="id", facts=facts)


def on_node8(server):
    return ServerFacts("project", 2, "node8")


@pytest.mark.parametrize(
    ("event", "destination"),
    [
        (about_a_server(Kind.MIGRATING), ""),
        (about_a_server(Kind.MIGRATED), "node8"),
        (about_a_server(Kind.EVACUATED, destination="node9"), "node9"),
        (about_a_server(Kind.MADE_ROOM), "node7"),
    ],
)
def test_a_consumer_of_version_1_0_gets_the_facts_about_a_server(event, destination):
    made = payload(ServerLookup().completed(event, on_node8), 0)
    old = EventPayload.obj_from_primitive(made).obj_to_primitive(target_version="1.0")
    assert old["nova_object.data"].keys() == RELEASED["nova_object.data"].keys()
    facts = {"project": "project", "priority": "2", "destination": destination}
    assert old["nova_object.data"]["facts"] == facts


def test_an_outage_costs_one_lookup_and_leaves_the_known_facts():
    lookup, event, failed = ServerLookup(), about_a_server(Kind.STRANDED), []

    def fail(server):
        failed.append(server)
        raise OSError

    known = lookup.completed(event, on_node8)
    assert lookup.completed(event, fail) == known
    unknown = lookup.completed(dataclasses.replace(event, server="other"), fail)
    assert unknown.facts == {"project": "", "priority": "", "destination": ""}
    assert failed == ["id"]
    assert lookup.completed(EVENT, on_node8) == EVENT
