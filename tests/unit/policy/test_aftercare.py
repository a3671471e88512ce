import pytest

from nova_uniserver.policy import aftercare
from nova_uniserver.policy.aftercare import Action, By, Case, Need, RecoverySettings

SETTINGS = RecoverySettings(
    interval=10, restore_delay=60, max_restore_delay=3600, lost_after=480
)
OURS = Action("shelve", By.US, 1000)
FAILED = Action("shelve", By.US, 1000, failed=True)


def later(name, by, failed=False, time=1100):
    return Action(name, by, time, failed)


@pytest.mark.parametrize(
    ("case", "need"),
    [
        (Case("shelved_offloaded", None, [OURS]), Need.RESTORE),
        (
            Case("shelved_offloaded", None, [later("unshelve", By.SOMEONE), OURS]),
            Need.RESTORE,
        ),
        (
            Case("shelved_offloaded", None, [later("shelve", By.SOMEONE), OURS]),
            Need.NOTHING,
        ),
        (Case("shelved_offloaded", None, []), Need.NOTHING),
        (Case("shelved_offloaded", None, [OURS], locked=True), Need.PATIENCE),
        (Case("shelved_offloaded", "unshelving", [OURS]), Need.PATIENCE),
        (Case("shelved", None, [OURS]), Need.OFFLOAD),
        (Case("shelved", None, [FAILED]), Need.OFFLOAD),
        (Case("active", "shelving", [OURS]), Need.PATIENCE),
        (Case("active", "shelving", [Action("shelve", By.US, 0)]), Need.INQUIRY),
        (Case("active", None, [OURS]), Need.NOTHING),
        (Case("active", None, [FAILED]), Need.RESTART),
        (Case("stopped", None, [later("stop", By.NOVA), FAILED]), Need.RESTART),
        (Case("stopped", None, [later("stop", By.SOMEONE), FAILED]), Need.NOTHING),
        (Case("active", None, [later("unlock", By.SOMEONE), FAILED]), Need.RESTART),
        (Case("active", None, [FAILED], locked=True), Need.PATIENCE),
        (Case("active", None, [Action("shelve", By.SOMEONE, 0, True)]), Need.NOTHING),
        (Case("active", None, [later("reboot", By.US), FAILED]), Need.NOTHING),
        (Case("error", None, [later("reboot", By.US, True), FAILED]), Need.OPERATOR),
        (Case("error", None, [later("unshelve", By.US), OURS]), Need.OPERATOR),
        (Case("error", "unshelving", [later("unshelve", By.US), OURS]), Need.OPERATOR),
        (Case("active", None, [later("resetState", By.US), OURS]), Need.PATIENCE),
        (Case("active", None, [later("resetState", By.US), FAILED]), Need.RESTART),
        (Case("active", None, [later("resetState", By.SOMEONE), FAILED]), Need.NOTHING),
    ],
)
def test_need(case, need):
    assert aftercare.need(case, 1200, SETTINGS) is need


def test_a_lost_shelve_is_awaited_for_an_hour_though_no_reset_is_recorded():
    case = Case("active", None, [OURS])
    needs = [aftercare.need(case, now, SETTINGS) for now in (1480, 5079, 5080)]
    assert needs == [Need.PATIENCE, Need.PATIENCE, Need.NOTHING]
    reset_late = Case("active", None, [OURS], left=9000)
    assert aftercare.need(reset_late, 12_599, SETTINGS) is Need.PATIENCE


def test_a_task_is_stuck_after_an_hour_whatever_is_locked_meanwhile():
    case = Case("shelved", "shelving_offloading", [later("lock", By.SOMEONE), OURS])
    assert [aftercare.stuck(case, now) for now in (4599, 4600)] == [False, True]
    assert not aftercare.stuck(Case("shelved", None, [OURS]), 9999)


def test_the_wait_counts_from_when_a_slow_victim_left():
    case = Case("shelved_offloaded", None, [OURS], left=1700)
    assert aftercare.restore_due(case, SETTINGS) == 1760


def shelved(*actions):
    return Case("shelved_offloaded", None, actions)


def test_each_eviction_within_a_day_doubles_the_wait():
    def wait(*times):
        case = shelved(*(Action("shelve", By.US, each) for each in times))
        return aftercare.restore_due(case, SETTINGS) - times[0]

    assert [wait(9), wait(9, 5), wait(9, 5, 1)] == [60, 120, 240]
    assert wait(100_000, 1) == 60
    assert wait(*range(2000, 0, -1)) == 3600


def test_failed_restores_back_off_and_unseen_room_is_tried_rarely():
    tries = [later("unshelve", By.US, time=each) for each in (1300, 1200)]
    assert aftercare.try_due(shelved(OURS), True, SETTINGS) == 0
    assert aftercare.try_due(shelved(*tries, OURS), True, SETTINGS) == 1300 + 120
    assert aftercare.try_due(shelved(OURS), False, SETTINGS) == 1000 + 3600
    assert aftercare.try_due(shelved(*tries, OURS), False, SETTINGS) == 1300 + 3600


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
    demand = aftercare.Demand(frozenset(ready), frozenset(too_full))
    found = aftercare.takes_room_of(demand, frozenset(hosts), frozenset(roomy), 1)
    assert found is taken


def history(text):
    """Oldest first. A capital letter marks the owner's request, and ! a failure."""
    names = {"evict": aftercare.EVICT_ENTRY, "off": aftercare.KEEP_STOPPED_ENTRY}
    actions = []
    for word in text.split():
        name = word[0].lower() + word[1:].rstrip("!")
        by = By.SOMEONE if word[0].isupper() else By.US
        actions.insert(0, Action(names.get(name, name), by, 1000, word.endswith("!")))
    return aftercare.without_entries(actions)


@pytest.mark.parametrize(
    ("text", "state", "need"),
    [
        ("evict off shelve unshelve", "active", Need.STOP),
        ("evict off shelve unshelve", "stopped", Need.NOTHING),
        ("evict off shelve unshelve", "error", Need.OPERATOR),
        ("evict off shelve unshelve Start", "active", Need.NOTHING),
        ("evict off shelve unshelve Delete Restore", "active", Need.NOTHING),
        ("evict off shelve Attach_volume unshelve", "active", Need.STOP),
        ("evict off shelve unshelve Reboot", "active", Need.NOTHING),
        ("evict off shelve unshelve evacuate", "active", Need.STOP),
        ("evict off shelve unshelve stop!", "active", Need.STOP),
        ("evict off shelve unshelve stop! stop! stop!", "active", Need.OPERATOR),
        ("evict off shelve Unshelve", "active", Need.NOTHING),
        ("evict off shelve Unshelve! Lock Unlock unshelve", "active", Need.STOP),
        ("evict off shelve unshelve evict shelve unshelve", "active", Need.STOP),
        (
            "evict off shelve unshelve Start evict shelve unshelve",
            "active",
            Need.NOTHING,
        ),
        ("evict Start off shelve unshelve", "active", Need.NOTHING),
        ("evict Stop shelve unshelve", "active", Need.STOP),
        ("Stop evict shelve unshelve", "active", Need.NOTHING),
        ("evict off evict shelve unshelve", "active", Need.NOTHING),
        ("evict off shelve!", "stopped", Need.NOTHING),
        ("evict off shelve!", "error", Need.STOP),
        ("evict off shelve!", "suspended", Need.RESET),
        ("evict off shelve resetState", "active", Need.STOP),
        ("evict off shelve! resetState stop", "stopped", Need.NOTHING),
        ("evict shelve!", "stopped", Need.RESTART),
    ],
)
def test_a_victim_that_was_off_ends_stopped_unless_its_owner_decides(text, state, need):
    assert aftercare.need(Case(state, None, history(text)), 1200, SETTINGS) is need
