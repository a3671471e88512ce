import pytest

from nova_uniserver.demo.machine import MachineDriver
from tests.functional.recovery.ward import Ward


@pytest.fixture
def open_ward(monkeypatch):
    """Starts a cloud in which hosts die. A guest that runs twice fails the test."""
    wards, twice = [], []

    def watching(start):
        def watched(driver, context, instance, *args, **more):
            others = [m for m in wards[0].machines.values() if m is not driver.machine]
            twice.extend(m.name for m in others if instance.uuid in m.running())
            start(driver, context, instance, *args, **more)

        return watched

    for name in ("spawn", "power_on"):
        monkeypatch.setattr(MachineDriver, name, watching(getattr(MachineDriver, name)))

    def start(hosts=3, options=None, vcpus=8):
        wards.append(Ward(options).__enter__())
        for name in "abcdefgh"[:hosts]:
            wards[0].add(name, vcpus=vcpus)
        return wards[0]

    yield start
    for ward in wards:
        ward.__exit__()
    assert not twice


@pytest.fixture
def ward(open_ward):
    return open_ward()
