import pytest

from nova_uniserver.policy.recovery import restore
from nova_uniserver.policy.recovery.restore import (
    RecoverySettings,
    Requester,
    ServerAction,
    VictimCase,
    VictimNeed,
)

SETTINGS = RecoverySettings(
    interval=10, restore_delay=60, max_restore_delay=3600, lost_after=480
)
OURS = ServerAction("shelve", Requester.US, 1000)
FAILED = ServerAction("shelve", Requester.US, 1000, failed=True)


def repairs(case, now, lost=False):
    steps = restore.plan_repair(case, now, SETTINGS, shelve_lost=lost)
    return [why.code for _, why in steps]


def later(name, by, failed=False, time=1100):
    return ServerAction(name, by, time, failed)


@pytest.mark.parametrize(
    ("case", "need"),
    [
        (VictimCase("shelved_offloaded", None, [OURS]), VictimNeed.RESTORE),
        (
            VictimCase(
                "shelved_offloaded", None, [later("unshelve", Requester.SOMEONE), OURS]
            ),
            VictimNeed.RESTORE,
        ),
        (
            VictimCase(
                "shelved_offloaded", None, [later("shelve", Requester.SOMEONE), OURS]
            ),
            VictimNeed.NOTHING,
        ),
        (VictimCase("shelved_offloaded", None, []), VictimNeed.NOTHING),
        (
            VictimCase("shelved_offloaded", None, [OURS], locked=True),
            VictimNeed.WAIT,
        ),
        (VictimCase("shelved_offloaded", "unshelving", [OURS]), VictimNeed.WAIT),
        (VictimCase("shelved", None, [OURS]), VictimNeed.OFFLOAD),
        (VictimCase("shelved", None, [FAILED]), VictimNeed.OFFLOAD),
        (VictimCase("active", "shelving", [OURS]), VictimNeed.WAIT),
        (
            VictimCase("active", "shelving", [ServerAction("shelve", Requester.US, 0)]),
            VictimNeed.CHECK_SHELVE,
        ),
        (VictimCase("active", None, [OURS]), VictimNeed.NOTHING),
        (VictimCase("active", None, [FAILED]), VictimNeed.RESTART),
        (
            VictimCase("stopped", None, [later("stop", Requester.NOVA), FAILED]),
            VictimNeed.RESTART,
        ),
        (
            VictimCase("stopped", None, [later("stop", Requester.SOMEONE), FAILED]),
            VictimNeed.NOTHING,
        ),
        (
            VictimCase("active", None, [later("unlock", Requester.SOMEONE), FAILED]),
            VictimNeed.RESTART,
        ),
        (VictimCase("active", None, [FAILED], locked=True), VictimNeed.WAIT),
        (
            VictimCase(
                "active", None, [ServerAction("shelve", Requester.SOMEONE, 0, True)]
            ),
            VictimNeed.NOTHING,
        ),
        (
            VictimCase("active", None, [later("reboot", Requester.US), FAILED]),
            VictimNeed.NOTHING,
        ),
        (
            VictimCase("error", None, [later("reboot", Requester.US, True), FAILED]),
            VictimNeed.ALERT,
        ),
        (
            VictimCase("error", None, [later("unshelve", Requester.US), OURS]),
            VictimNeed.ALERT,
        ),
        (
            VictimCase("error", "unshelving", [later("unshelve", Requester.US), OURS]),
            VictimNeed.ALERT,
        ),
        (
            VictimCase("active", None, [later("resetState", Requester.US), OURS]),
            VictimNeed.WAIT,
        ),
        (
            VictimCase("active", None, [later("resetState", Requester.US), FAILED]),
            VictimNeed.RESTART,
        ),
        (
            VictimCase(
                "active", None, [later("resetState", Requester.SOMEONE), FAILED]
            ),
            VictimNeed.NOTHING,
        ),
    ],
)
def test_need(case, need):
    assert restore.need(case, 1200, SETTINGS) is need


def test_a_lost_shelve_is_awaited_for_an_hour_though_no_reset_is_recorded():
    case = VictimCase("active", None, [OURS])
    needs = [restore.need(case, now, SETTINGS) for now in (1480, 5079, 5080)]
    assert needs == [VictimNeed.WAIT, VictimNeed.WAIT, VictimNeed.NOTHING]
    reset_late = VictimCase("active", None, [OURS], left=9000)
    assert restore.need(reset_late, 12_599, SETTINGS) is VictimNeed.WAIT


def test_a_task_is_stuck_after_an_hour_whatever_is_locked_meanwhile():
    case = VictimCase(
        "shelved", "shelving_offloading", [later("lock", Requester.SOMEONE), OURS]
    )
    assert [repairs(case, now) for now in (4599, 4600)] == [[], ["task_stuck"]]
    assert repairs(VictimCase("shelved", None, [OURS]), 9999) == ["not_offloaded"]


def test_a_late_shelve_is_reset_only_if_it_is_lost():
    case = VictimCase("active", "shelving", [OURS])
    assert repairs(case, 1479, lost=True) == repairs(case, 1480) == []
    assert repairs(case, 1480, lost=True) == ["shelve_lost"]


def test_a_failed_restart_is_an_alert_and_is_repeated_after_a_pause():
    case = VictimCase("error", None, [later("reboot", Requester.US, True), FAILED])
    assert repairs(case, 1159) == ["start_failed"]
    assert repairs(case, 1160) == ["start_failed", "shelve_failed"]
    assert restore.needs_polling(case, 1159, SETTINGS)


def test_the_wait_counts_from_when_a_slow_victim_left():
    case = VictimCase("shelved_offloaded", None, [OURS], left=1700)
    assert restore.restore_due(case, SETTINGS) == 1760


def shelved(*actions):
    return VictimCase("shelved_offloaded", None, actions)


def test_each_eviction_within_a_day_doubles_the_wait():
    def wait(*times):
        case = shelved(*(ServerAction("shelve", Requester.US, each) for each in times))
        return restore.restore_due(case, SETTINGS) - times[0]

    assert [wait(9), wait(9, 5), wait(9, 5, 1)] == [60, 120, 240]
    assert wait(100_000, 1) == 60
    assert wait(*range(2000, 0, -1)) == 3600


def test_failed_restores_back_off_and_unseen_room_is_tried_rarely():
    tries = [later("unshelve", Requester.US, time=each) for each in (1300, 1200)]
    assert restore.try_due(shelved(OURS), True, SETTINGS) == 0
    assert restore.try_due(shelved(*tries, OURS), True, SETTINGS) == 1300 + 120
    assert restore.try_due(shelved(OURS), False, SETTINGS) == 1000 + 3600
    assert restore.try_due(shelved(*tries, OURS), False, SETTINGS) == 1300 + 3600


@pytest.mark.parametrize(
    ("ready", "too_full", "hosts", "roomy", "taken"),
    [
        ("b", "", "b", "", True),
        ("b", "", "bc", "", True),
        ("b", "", "", "", True),
        ("b", "", "c", "", False),
        ("b", "", "b", "b", False),
        ("b", "", "bc", "c", True),
        ("bc", "", "bc", "", False),
        ("", "b", "b", "", True),
        ("", "", "b", "", False),
    ],
)
def test_a_restore_waits_only_if_it_could_take_the_room_of_a_dead_hosts_server(
    ready, too_full, hosts, roomy, taken
):
    demand = restore.RoomDemand(frozenset(ready), frozenset(too_full))
    found = restore.rival({"server": demand}, frozenset(hosts), frozenset(roomy))
    assert found == ("server" if taken else None)


def history(text):
    """Oldest first. A capital letter marks the owner's request, and ! a failure."""
    names = {"evict": restore.EVICT_ENTRY, "off": restore.KEEP_STOPPED_ENTRY}
    actions = []
    for word in text.split():
        name = word[0].lower() + word[1:].rstrip("!")
        by = Requester.SOMEONE if word[0].isupper() else Requester.US
        actions.insert(
            0, ServerAction(names.get(name, name), by, 1000, word.endswith("!"))
        )
    return restore.without_entries(actions)


@pytest.mark.parametrize(
    ("text", "state", "need"),
    [
        ("evict off shelve unshelve", "active", VictimNeed.STOP),
        ("evict off shelve unshelve", "stopped", VictimNeed.NOTHING),
        ("evict off shelve unshelve", "error", VictimNeed.ALERT),
        ("evict off shelve unshelve Start", "active", VictimNeed.NOTHING),
        ("evict off shelve unshelve Delete Restore", "active", VictimNeed.NOTHING),
        ("evict off shelve Attach_volume unshelve", "active", VictimNeed.STOP),
        ("evict off shelve unshelve Reboot", "active", VictimNeed.NOTHING),
        ("evict off shelve unshelve evacuate", "active", VictimNeed.STOP),
        ("evict off shelve unshelve stop!", "active", VictimNeed.STOP),
        ("evict off shelve unshelve stop! stop! stop!", "active", VictimNeed.ALERT),
        ("evict off shelve Unshelve", "active", VictimNeed.NOTHING),
        ("evict off shelve Unshelve! Lock Unlock unshelve", "active", VictimNeed.STOP),
        ("evict off shelve unshelve evict shelve unshelve", "active", VictimNeed.STOP),
        (
            "evict off shelve unshelve Start evict shelve unshelve",
            "active",
            VictimNeed.NOTHING,
        ),
        ("evict Start off shelve unshelve", "active", VictimNeed.NOTHING),
        ("evict Stop shelve unshelve", "active", VictimNeed.STOP),
        ("Stop evict shelve unshelve", "active", VictimNeed.NOTHING),
        ("evict off evict shelve unshelve", "active", VictimNeed.NOTHING),
        ("evict off shelve!", "stopped", VictimNeed.NOTHING),
        ("evict off shelve!", "error", VictimNeed.STOP),
        ("evict off shelve!", "suspended", VictimNeed.RESET),
        ("evict off shelve resetState", "active", VictimNeed.STOP),
        ("evict off shelve! resetState stop", "stopped", VictimNeed.NOTHING),
        ("evict shelve!", "stopped", VictimNeed.RESTART),
    ],
)
def test_a_victim_that_was_off_ends_stopped_unless_its_owner_decides(text, state, need):
    assert restore.need(VictimCase(state, None, history(text)), 1200, SETTINGS) is need
