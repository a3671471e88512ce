import pytest

from tests.functional.machine import MachineDriver
from tests.functional.recovery.cluster import Cluster


@pytest.fixture
def open_cluster(monkeypatch):
    """Starts a cloud in which hosts die. A guest that runs twice fails the test."""
    clusters, twice = [], []

    def watching(start):
        def watched(driver, context, instance, *args, **more):
            others = [
                m for m in clusters[0].machines.values() if m is not driver.machine
            ]
            twice.extend(m.name for m in others if instance.uuid in m.running())
            start(driver, context, instance, *args, **more)

        return watched

    for name in ("spawn", "power_on"):
        monkeypatch.setattr(MachineDriver, name, watching(getattr(MachineDriver, name)))

    def start(hosts=3, options=None, vcpus=8):
        clusters.append(Cluster(options).__enter__())
        for name in "abcdefgh"[:hosts]:
            clusters[0].add(name, vcpus=vcpus)
        return clusters[0]

    yield start
    for cluster in clusters:
        cluster.__exit__()
    assert not twice


@pytest.fixture
def cluster(open_cluster):
    return open_cluster()
