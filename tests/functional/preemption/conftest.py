import pytest


@pytest.fixture
def small(open_site):
    """Hosts of four vCPUs, with options for preemption."""

    def start(hosts=1, options=None, **preemption):
        options = {"uniserver_preemption": preemption, **(options or {})}
        return open_site(hosts, options, vcpus=4)

    return start
