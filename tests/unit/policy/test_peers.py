import pytest

from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import eviction_plan
from nova_uniserver.policy.scheduling import victims as rules
from nova_uniserver.policy.scheduling.victims import Peers, PeerVerdict, Resident

EVICTABLE = {name: Resident(name, "", Rank(int(name), False)) for name in "10"}
BOTH = frozenset(EVICTABLE)


@pytest.mark.parametrize(("most", "required"), [(1, "01"), (2, "0"), (3, "")])
def test_only_as_many_members_must_go_as_the_group_demands(most, required):
    assert Peers(BOTH, most).judge(BOTH, EVICTABLE) == PeerVerdict(frozenset(required))


def test_one_server_of_a_same_host_hint_stays_and_a_safe_one_will_do():
    assert Peers(same_host=BOTH).judge(BOTH, EVICTABLE).kept == EVICTABLE["1"]
    named = BOTH | {"safe"}
    assert Peers(same_host=named).judge(named, EVICTABLE).kept is None


@pytest.mark.parametrize(("vcpus", "left"), [(1, ["own"]), (3, ["own", "other"])])
def test_beside_a_kept_peer_a_higher_priority_goes_only_if_it_would_anyway(vcpus, left):
    kept = eviction_plan.Evictable("kept", 0, {"VCPU": 1})
    victims = [
        eviction_plan.Evictable(name, 1, {"VCPU": 2}) for name in ("own", "other")
    ]
    host = eviction_plan.CandidateHost(
        "a", {"VCPU": eviction_plan.Inventory(5)}, {"VCPU": 5}, victims
    )
    host = rules.beside_kept_peer(
        host, kept, {"own"}, eviction_plan.Demand({"VCPU": vcpus})
    )
    assert [each.id for each in host.victims] == left
