"""The audit finds each fault that is put into a faultless race."""

import dataclasses

import pytest

from tools.benchmarks.race_audit import Race, Request, Resident, audit

FAULTS = (
    "needless_evictions",
    "wrongly_refused",
    "overcommitted_hosts",
    "leaked_allocations",
)
# Two hosts of four vCPUs. The newcomer evicts a1, and a large one is rightly refused.
RESIDENTS = {
    "a1": Resident("a", 2, evictable=True),
    "a2": Resident("a", 2, evictable=True),
    "b1": Resident("b", 2, evictable=True),
    "b2": Resident("b", 2, evictable=False),
}
NEW, LARGE = (
    Request("new", 2, True, 10, 20, "a"),
    Request("large", 3, True, 5, 30, None),
)
END = {"new": ("a", 2), "a2": ("a", 2), "b1": ("b", 2), "b2": ("b", 2)}
BOOKS = {(server, *where) for server, where in END.items()}
CLEAN = Race(4, ["a", "b"], RESIDENTS, [NEW, LARGE], {"a1": "new"}, [END], BOOKS)


def faults(**changes):
    result = audit(dataclasses.replace(CLEAN, **changes))
    return {name: result[name] for name in FAULTS if result[name]}


def test_a_faultless_race():
    counts = {"requests": 2, "refused": 1, "evictions": 1}
    assert audit(CLEAN) == counts | dict.fromkeys(FAULTS, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"victims": {"a1": "new", "a2": "new"}},
        {"victims": {"b1": "large"}},
        {"victims": {"a1": None}},
        {"residents": RESIDENTS | {"a1": Resident("a", 2, evictable=False)}},
        {"residents": {name: each for name, each in RESIDENTS.items() if name != "b1"}},
        {
            "victims": {"a1": "new", "a2": "new"},
            "requests": [NEW, Request("low", 2, False, 15, 25, "a")],
        },
    ],
    ids=["one more", "in vain", "unowned", "forbidden", "room", "hidden by a low boot"],
)
def test_a_needless_eviction(changes):
    assert faults(**changes) == {"needless_evictions": 1}


@pytest.mark.parametrize(("vcpus", "answered"), [(2, 30), (4, 9)])
def test_a_refusal_although_evictions_would_have_done(vcpus, answered):
    refused = dataclasses.replace(LARGE, vcpus=vcpus, answered=answered)
    assert faults(requests=[NEW, refused]) == {"wrongly_refused": 1}


def test_a_refusal_although_a_low_boot_could_have_been_evicted():
    low = Request("low", 2, False, 1, 2, "b")
    residents = {name: each for name, each in RESIDENTS.items() if name != "b1"}
    refused = Request("refused", 2, True, 3, 4, None)
    race = dataclasses.replace(
        CLEAN, sound_hosts=["b"], residents=residents, victims={}
    )
    for asked, wrong in ((3, 1), (1, 0)):
        requests = [low, dataclasses.replace(refused, asked=asked)]
        result = audit(dataclasses.replace(race, requests=requests))
        assert result["wrongly_refused"] == wrong


def test_a_newcomer_that_starts_before_its_victim_has_gone():
    assert faults(samples=[END | {"a1": ("a", 2)}, END]) == {"overcommitted_hosts": 1}


@pytest.mark.parametrize("wrong", [("hold", "a", 1), ("a2", "a", 2)])
def test_an_allocation_too_many_or_too_few(wrong):
    assert faults(allocations=BOOKS ^ {wrong}) == {"leaked_allocations": 1}
