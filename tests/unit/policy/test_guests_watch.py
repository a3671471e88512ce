import dataclasses
import math

import pytest

from nova_uniserver.policy.health import guests_watch
from nova_uniserver.policy.health.guests import Failure, GuestSettings
from nova_uniserver.policy.health.guests_watch import (
    TIMEOUT,
    WATCH,
    Probe,
    Watch,
    WatchedGuest,
)

SETTINGS = GuestSettings(True, True, 3, boot_time=120, watch_interval=5, many_hung=3)
AGENT, OUTPUT = Watch(Failure.HANG_AGENT, 30), Watch(Failure.HANG_OUTPUT, 30)
ANSWER, IDLE = Probe(answered=True), Probe("idle")


def probed(watch, probes, booted=-1000):
    """Return a guest after probes, each at its time."""
    guest = WatchedGuest(watch, booted, active=0)
    for at, probe in probes.items():
        guest = guests_watch.observe(guest, probe, at, at)
    return guest


def hung(guest, troubled=-math.inf):
    return guests_watch.is_hung(dataclasses.replace(guest, shielded=troubled), SETTINGS)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({}, None),
        ({TIMEOUT: "30"}, None),
        ({WATCH: "agent", TIMEOUT: "30"}, AGENT),
        ({WATCH: " Output ", TIMEOUT: " 30"}, OUTPUT),
        ({WATCH: "output"}, Watch(Failure.HANG_OUTPUT, 120)),
    ],
)
def test_metadata_gives_the_watch(metadata, expected):
    assert guests_watch.parse(metadata, has_agent=True) == expected


@pytest.mark.parametrize("mode", ["", "true", "agent,output"])
def test_an_unknown_mode_is_ignored(mode):
    assert guests_watch.parse({WATCH: mode}, has_agent=True).code == "bad_watch"


@pytest.mark.parametrize(
    "timeout", ["", "9", "-30", "1h", "30.5", "nan", "1e3", "604801", "9" * 255, "²²"]
)
def test_a_bad_timeout_cancels_the_watch(timeout):
    found = guests_watch.parse({WATCH: "output", TIMEOUT: timeout}, has_agent=True)
    assert found.code == "bad_watch_timeout"


def test_only_the_agent_needs_its_channel():
    found = guests_watch.parse({WATCH: "agent"}, has_agent=False)
    assert found.code == "no_agent_channel"
    assert isinstance(guests_watch.parse({WATCH: "output"}, has_agent=False), Watch)


@pytest.mark.parametrize("watch", [AGENT, OUTPUT])
def test_a_guest_is_hung_after_its_whole_timeout(watch):
    assert not hung(probed(watch, {1: ANSWER, 5: IDLE, 34: IDLE}))
    assert hung(probed(watch, {1: ANSWER, 5: IDLE, 35: IDLE}))


def test_io_keeps_a_guest_with_a_silent_agent_alive():
    assert not hung(probed(AGENT, {1: ANSWER, 5: Probe(1), 99: Probe(2)}))


def test_a_pause_or_a_failed_probe_begins_the_silence_anew():
    assert not hung(probed(OUTPUT, {5: IDLE, 20: None, 60: IDLE, 89: IDLE}))
    assert not hung(probed(OUTPUT, {5: None, 99: None}))


def test_the_timeout_begins_after_the_boot_time():
    assert not hung(probed(OUTPUT, {5: IDLE, 149: IDLE}, booted=0))
    assert hung(probed(OUTPUT, {5: IDLE, 150: IDLE}, booted=0))


def test_only_an_answer_since_the_boot_ends_the_boot_time():
    probes = {10: ANSWER, 15: IDLE, 45: IDLE}
    assert hung(probed(AGENT, probes, booted=9))
    assert not hung(probed(AGENT, probes, booted=11))


def test_an_agent_that_never_ran_is_reported_and_not_reset():
    early, late = (probed(AGENT, {5: IDLE, at: IDLE}, booted=0) for at in (149, 999))
    assert guests_watch.missing_agent(early, SETTINGS) is None
    assert guests_watch.missing_agent(late, SETTINGS).code == "no_agent"
    assert not hung(late)


def test_a_guest_that_hung_before_the_watch_began_is_known_by_its_open_channel():
    silent = Probe("idle", connected=True)
    assert hung(probed(AGENT, {5: silent, 35: silent}))


def test_after_trouble_on_the_host_a_guest_gets_its_whole_timeout():
    guest = probed(OUTPUT, {5: IDLE, 100: IDLE})
    assert not hung(guest, troubled=71)
    assert hung(guest, troubled=70)


@pytest.mark.parametrize(
    ("silent", "sound", "many"),
    [(2, 0, False), (3, 0, True), (3, 2, True), (3, 3, False), (11, 10, True)],
)
def test_many_are_three_and_more_than_half(silent, sound, many):
    # Long before their own timeout.
    quiet = probed(Watch(Failure.HANG_AGENT, 600), {1: ANSWER, 5: IDLE, 10: IDLE})
    found = [quiet] * silent + [probed(AGENT, {10: ANSWER})] * sound
    stopped = [probed(AGENT, {10: None})] * 20
    assert bool(guests_watch.many_hung(quiet, found + stopped, SETTINGS)) is many


def test_guests_that_have_long_been_silent_shield_only_each_other():
    old = probed(OUTPUT, {5: IDLE, 1000: IDLE})
    new = probed(OUTPUT, {900: IDLE, 1000: IDLE})
    assert guests_watch.many_hung(old, [old, old, old, new], SETTINGS)
    assert not guests_watch.many_hung(new, [old, old, old, new], SETTINGS)


@pytest.mark.parametrize(
    ("others", "many"), [("b" * 20, False), ("bc", True), ("aa", True), ("ab", True)]
)
def test_another_projects_hung_guests_count_once(others, many):
    silent = probed(OUTPUT, {5: IDLE, 100: IDLE})
    guests = [dataclasses.replace(silent, project=each) for each in "a" + others]
    assert bool(guests_watch.many_hung(guests[0], guests, SETTINGS)) is many


@pytest.mark.parametrize(("at", "many"), [(20, False), (21, True)])
def test_a_log_looks_hung_after_half_its_timeout(at, many):
    guest = probed(OUTPUT, {5: IDLE, at: IDLE})
    assert bool(guests_watch.many_hung(guest, [guest] * 3, SETTINGS)) is many
