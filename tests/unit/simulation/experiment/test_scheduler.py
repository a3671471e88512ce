import hypothesis
from hypothesis import strategies as st

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.scheduling import eviction_plan, placement
from nova_uniserver.policy.scheduling.placement import HostStatus, Purpose
from nova_uniserver.simulation.experiment.cloud import SimulatedCloud
from nova_uniserver.simulation.experiment.draws import CORES, SIZES
from nova_uniserver.simulation.experiment.model import SimulatedServer
from tests.unit.simulation.experiment.staged import DEFAULTS

HOST = st.tuples(
    st.sampled_from(State), st.sampled_from(Margins), st.lists(st.integers(0, 3))
)


def build(hosts):
    cloud = SimulatedCloud([margins for _, margins, _ in hosts], DEFAULTS)
    cloud.on_change = lambda host: None
    for host, (state, _, priorities) in zip(cloud.hosts, hosts, strict=True):
        host.state = state
        cloud.changed(host)
        for number, priority in enumerate(priorities):
            if SIZES[priority] <= host.free:
                rank = cloud.scheduler.ranks[priority]
                cloud.put(SimulatedServer(f"{host.number}-{number}", rank), host)
    return cloud


@hypothesis.given(st.lists(HOST, min_size=1, max_size=8), st.integers(0, 3))
def test_the_index_finds_as_good_a_host_as_asking_each(hosts, priority):
    cloud = build(hosts)
    rank, rule = cloud.scheduler.ranks[priority], DEFAULTS.placement

    def merit(host):
        status = HostStatus(host.state, host.margins)
        return placement.weight(status, rank, rule), host.free

    admitted = [
        host
        for host in cloud.hosts
        if host.free >= SIZES[priority] and host.state is not State.UNAVAILABLE
    ]
    found = cloud.scheduler.find(priority, Purpose.EVACUATION)
    assert (found and merit(found)) == max(map(merit, admitted), default=None)


@hypothesis.given(st.lists(HOST, min_size=1, max_size=8), st.integers(2, 3))
def test_it_evicts_as_the_planner_would_among_all_hosts(hosts, priority):
    cloud = build(hosts)
    books = [
        eviction_plan.CandidateHost(
            str(host.number),
            {"VCPU": eviction_plan.Inventory(CORES)},
            {"VCPU": CORES - host.free},
            [
                eviction_plan.Evictable(
                    each.id, each.rank.priority, {"VCPU": each.size}
                )
                for each in host.servers.values()
                if not each.rank.high
            ],
        )
        for host in cloud.hosts
        if host.state is State.RELIABLE
    ]
    wanted = eviction_plan.plan(books, eviction_plan.Demand({"VCPU": SIZES[priority]}))

    found = cloud.scheduler.plan(priority, Purpose.BOOT)

    if isinstance(wanted, eviction_plan.NoPlan):
        assert found is None
    else:
        host, victims = found
        assert all(each.host is host for each in victims)
        assert host.free + sum(each.size for each in victims) >= SIZES[priority]
        assert sorted(each.rank.priority for each in victims) == sorted(
            each.priority for each in wanted.victims
        )
