"""What belongs to an incident's record, and what the report makes of it."""

import dataclasses
import json
import random
import uuid

import pytest

from nova_uniserver.cloud.marks.incidents import metadata
from nova_uniserver.policy import incidents as policy
from nova_uniserver.policy.incidents import (
    Action,
    Event,
    HostFacts,
    Impact,
    Incident,
    Outcome,
    Role,
    Step,
)
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.status.incidents import report

UNRELIABLE = Event(Step.UNRELIABLE, 100)
SILENCE = (Event(Step.LAST_SEEN, 200), Event(Step.SILENT, 230))
DEATH = (*SILENCE, Event(Step.FENCE_BEGAN, 231), Event(Step.FENCED, 235))
RESIDENT = Impact("s", Role.RESIDENT)


def largest_record():
    """Return a full record, of texts that compress badly."""
    draw = random.Random(0)

    def impact():
        name = "".join(chr(draw.randrange(33, 127)) for _ in range(255))
        server, project = (str(uuid.UUID(int=draw.getrandbits(128))) for _ in "ab")
        down, ended = (round(draw.uniform(1e9, 2e9), 1) for _ in "ab")
        named = Impact(server, Role.RESIDENT, policy.short_name(name), project)
        return named._replace(down=down, ended=ended, destination=server[::-1])

    servers = tuple(impact() for _ in range(policy.MAX_SERVERS))
    return Incident("large", "a", 2.0, events=DEATH, servers=servers)


def follow(*rounds):
    """Return the incidents after these rounds. Seeing one again changes nothing."""
    found = []
    for now, events, more in rounds:
        facts = HostFacts("a", events, **{"boot_id": "first", **more})
        for _ in range(2):
            before = list(found)
            found[-1:] = policy.follow_host(found[-1] if found else None, facts, now)
        assert [each.id for each in found] == [each.id for each in before]
    return found


def steps(incident):
    return {each.step for each in incident.events}


def server(events, impact=RESIDENT, state="active", running=False, actions=()):
    incident = Incident("id", "a", 200, events=events)
    return policy.follow_server(
        incident,
        impact,
        state=state,
        host="b",
        running=running,
        actions=actions,
        now=999,
    )


def test_a_healthy_host_has_no_incident():
    assert follow((10, (), {"alive": True})) == []


def test_a_host_that_is_back_is_not_healthy_by_its_old_summary():
    rounds = [(240, DEATH, {}), (300, (), {"alive": True, "has_reported": False})]
    assert not follow(*rounds)[0].end
    new = {"alive": True, "boot_id": "second"}
    rounds += [
        (310, [Event(Step.UNRELIABLE, 290)], new),
        (900, (), new | {"since": 800}),
    ]
    (incident,) = follow(*rounds)
    assert incident.end[:2] == (Step.HEALTHY, 800)
    assert report(incident, 999).failures == ("died",)


@pytest.mark.parametrize("before", [DEATH, (UNRELIABLE, *DEATH), ()])
def test_the_report_shows_a_crashs_cause_that_comes_late(before):
    def back(now, crash):
        state = Event(Step.UNRELIABLE, 290, detail=f"it crashed; {crash}")
        return now, [state], {"alive": True, "boot_id": "second", "crash": crash}

    (incident,) = follow((240, before, {}), back(310, "unknown"), back(600, "a panic"))
    story = " ".join(each.text for each in report(incident, 999).timeline)
    assert ("a panic" in story, "unknown" in story) == (True, False)


@pytest.mark.parametrize(
    ("boot", "step"), [("first", Step.KEPT_RUNNING), ("second", Step.REBOOTED)]
)
def test_the_boot_id_tells_a_crash_from_a_lost_heartbeat(boot, step):
    (incident,) = follow(
        (230, SILENCE, {}), (260, (), {"alive": True, "boot_id": boot})
    )
    assert {step, Step.BACK, Step.HEALTHY} <= steps(incident)
    found = server(incident.events, running=True)
    assert (found and found.outcome) == (Outcome.RESTARTED if boot != "first" else None)


def test_a_summary_that_cannot_be_read_ends_no_incident():
    unknown = {"alive": True, "known": False}
    assert not follow((101, [UNRELIABLE], {}), (150, (), unknown))[0].end


def test_a_second_death_is_a_second_incident():
    probation, again = Event(Step.UNRELIABLE, 290), Event(Step.SILENT, 500)
    first, second = follow(
        (240, DEATH, {}),
        (300, [probation], {"alive": True, "boot_id": "second"}),
        (500, [probation, again], {"boot_id": "second"}),
    )
    assert (first.end.step, second.opened, second.end) == (Step.SUPERSEDED, 500, None)


def test_a_death_during_a_drill_is_no_drill():
    drill, real = follow(
        (101, [UNRELIABLE], {"drill": True, "alive": True}),
        (240, [UNRELIABLE, *DEATH], {"drill": True}),
    )
    assert (drill.drill, real.drill) == (True, False)
    assert Step.UNRELIABLE not in steps(real)


def test_a_deleted_host_ends_its_incident():
    (incident,) = follow((240, DEATH, {}), (900, (), {"removed": True}))
    assert incident.end.step == Step.REMOVED


@pytest.mark.parametrize(
    ("events", "state", "actions", "outcome", "downtime"),
    [
        (SILENCE, "active", [], Outcome.UNKNOWN, None),
        (DEATH, "error", [Action("evacuate", 240)], Outcome.DOWN, 800),
        (DEATH, "active", [Action("start", 150, 160)], Outcome.DOWN, 800),
        (DEATH, "active", [Action("evacuate", 240, 250)], Outcome.EVACUATED, 50),
        (DEATH, "stopped", [Action("evacuate", 240, 250)], Outcome.STOPPED, None),
        (
            DEATH,
            "stopped",
            [Action("evacuate", 240, 250), Action("stop", 260)],
            Outcome.EVACUATED,
            50,
        ),
        (DEATH, "deleted", [Action("delete", 300)], Outcome.DELETED, 100),
    ],
)
def test_a_residents_downtime(events, state, actions, outcome, downtime):
    impact = server(events, state=state, running=True, actions=actions)
    incident = Incident("id", "a", 200, events=events, servers=(impact,))
    (row,) = report(incident, 1000).servers
    assert (row.outcome, row.downtime) == (outcome, downtime)


def test_guests_that_were_stuck_are_down_until_their_storage_is_back():
    lost = [Event(Step.STORAGE_LOST, 200), Event(Step.GUESTS_STUCK, 220)]
    (incident,) = follow((220, lost, {"alive": True}), (300, (), {"alive": True}))
    found = server(incident.events, running=True)
    assert (found.outcome, found.down, found.ended) == (Outcome.RESUMED, 200, 300)


def test_a_cold_migration_that_was_requested_before_its_record_ends():
    move = Migration(1, "m", "migration", "confirmed", "a", "c", "s", created=110)
    impact = policy.impact_of(Incident("id", "a", 100), move)
    found = server([UNRELIABLE], impact, actions=[Action("migrate", 107, 130)])
    assert found[4:7] == (Outcome.COLD_MIGRATED, 110, 130)


@pytest.mark.parametrize("running", [True, False])
def test_a_cold_migration_that_awaits_its_confirmation(running):
    move = Migration(1, "m", "migration", "finished", "a", "c", "s", created=110)
    impact = policy.impact_of(Incident("id", "a", 100), move)
    found = server(
        [UNRELIABLE], impact, "resized", running, [Action("migrate", 107, 130)]
    )
    ran, stopped = (Outcome.COLD_MIGRATED, 110, 130), (Outcome.STOPPED, None, None)
    assert found[4:7] == (ran if running else stopped)


def test_a_migration_that_a_death_has_interrupted_is_not_awaited():
    broken = Migration(1, "m", "live-migration", "running", "a", "b", "s", updated=200)
    evacuation = dataclasses.replace(broken, id=2, kind="evacuation", status="done")
    assert policy.under_way([broken], 300) == [broken]
    assert policy.under_way([broken, evacuation], 300) == []
    assert policy.under_way([broken], 9000) == []


def test_the_records_are_bounded_and_old_ones_without_a_death_go_first():
    def incident(number, *events):
        return Incident(str(number), "a", number, events=events, closed=number > 0)

    end = Event(Step.HEALTHY, 900)
    found = [incident(0), incident(1, *DEATH, end)]
    found += [incident(number, end) for number in range(2, policy.MAX_INCIDENTS + 2)]
    sizes = {each.id: 1 for each in found}
    assert list(policy.surplus(found, sizes)) == ["2", "3"]
    assert "0" not in policy.surplus(found, dict.fromkeys(sizes, policy.MAX_SIZE))
    assert not policy.may_open(policy.MAX_UNFENCED, fenced=False)
    assert policy.may_open(policy.MAX_UNFENCED, fenced=True)
    assert not policy.may_open(policy.MAX_INCIDENTS, fenced=True)


def test_servers_beyond_the_limits_are_left_out_and_that_is_said():
    large = largest_record()
    assert policy.bounded(large.servers * 2, 999) == (list(large.servers), False)
    assert policy.bounded([*large.servers, RESIDENT], 999) == (
        list(large.servers),
        True,
    )
    assert policy.room_for_servers([large] * 7) == 0
    assert len(json.dumps(metadata(large))) < 100 * 1024
