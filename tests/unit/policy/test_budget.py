import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nova_uniserver.cloud.marks import charges
from nova_uniserver.policy.scheduling.budget import Account, Budget, EvictionCause

EVACUATIONS, DRAINS = Account(EvictionCause.EVACUATION), Account(EvictionCause.DRAIN)
A, B, C = (Account(EvictionCause.REQUEST, name) for name in "abc")


def greedy(budget, accounts):
    """Return what each account gets if each in turn takes all that it may."""
    used = collections.Counter()
    for each in accounts:
        used[each] += max(0, budget.left(each, used))
    return used


@pytest.mark.parametrize(
    ("budget", "shares"),
    [
        (Budget(100, 0.5), [50, 25, 13, 50, 50]),
        (Budget(100, 0.07), [7, 7, 7, 50, 50]),
        (Budget(100, 0.5).unshared(), [100, 0, 0, 50, 50]),
        (Budget(2, 0.5), [1, 1, 0, 1, 1]),
        (Budget(1, 0.5), [1, 0, 0, 1, 0]),
        (Budget(0, 0.5), [0, 0, 0, 0, 0]),
    ],
)
def test_three_projects_then_drains_then_evacuations_take_all_they_may(budget, shares):
    assert list(greedy(budget, [A, B, C, DRAINS, EVACUATIONS]).values()) == shares


@given(st.integers(0, 200), st.lists(st.sampled_from([A, B, C, DRAINS, EVACUATIONS])))
def test_neither_budget_is_ever_exceeded(size, accounts):
    used = greedy(Budget(size, 0.5), accounts)
    assert used[A] + used[B] + used[C] <= size
    assert used[DRAINS] + used[EVACUATIONS] <= size


def test_a_note_tells_its_project_only_to_one_who_names_it():
    account, other = (
        Account(EvictionCause.REQUEST, "shop"),
        Account(EvictionCause.REQUEST),
    )
    note = charges.encode(account, "req-1")
    assert "shop" not in note
    assert note != charges.encode(account, "req-2")
    assert charges.decode(note, "req-1", "shop") == account
    assert charges.decode(note, "req-1", "bank") == other
    assert charges.decode(charges.encode(DRAINS, "req-1"), "req-1", "shop") == DRAINS


@pytest.mark.parametrize("note", [None, "Traceback", "[]", '{"cause":"later"}'])
def test_an_eviction_by_another_release_uses_no_rescues_budget(note):
    assert charges.decode(note, "req-1", "shop") == Account(EvictionCause.REQUEST)
