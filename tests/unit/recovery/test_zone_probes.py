"""Which servers of a lost zone reach the planner while their hosts are probed."""

import types

import pytest

from nova_uniserver.cloud.marks.aggregate import RecoveryRecord
from nova_uniserver.policy.recovery import zones
from nova_uniserver.recovery.fencing.verification import PENDING
from nova_uniserver.recovery.moves.lost_zones import ZoneProbes

LOST = RecoveryRecord("service", 0, zone=zones.ZoneLoss())
DEAD = {"a": LOST, "b": LOST, "c": LOST, "elsewhere": RecoveryRecord("service", 0)}


class Verifier:
    """Gives each host's answers in turn, and then finds it off."""

    settings = types.SimpleNamespace(probe_timeout=60)

    def __init__(self, **answers):
        self.answers, self.probed = answers, set()

    def unconfirmed_hosts(self, hosts, dead):
        self.probed |= (hosts := set(hosts))
        return {h: self.answers[h].pop(0) for h in hosts if self.answers.get(h)}


@pytest.fixture(autouse=True)
def _two_at_once(monkeypatch):
    monkeypatch.setattr(zones, "AT_ONCE", 2)


def next_hosts(probes):
    """Each host has one server. That of c has the highest priority."""
    new = types.SimpleNamespace
    ready = [
        new(server=new(id=host), case=new(host=host, rank=new(priority=priority)))
        for priority, host in enumerate(("elsewhere", "a", "b", "c"))
    ]
    return {each.case.host for each in probes.next_in_line(ready, DEAD)}


def test_only_the_hosts_that_are_next_are_probed_and_a_slow_one_is_awaited():
    verifier = Verifier(c=[PENDING] * 3)
    assert next_hosts(ZoneProbes(verifier)) == {"elsewhere", "b", "c"}
    assert (verifier.probed, verifier.answers) == ({"b", "c"}, {"c": []})


def test_hosts_that_may_be_on_do_not_keep_the_others_waiting():
    probes = ZoneProbes(Verifier(b=["it answers"] * 2, c=["it answers", PENDING]))
    assert "a" not in next_hosts(probes)
    assert next_hosts(probes) == DEAD.keys()
