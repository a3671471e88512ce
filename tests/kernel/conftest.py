import pytest

from tests.kernel.server import Server
from tools.labcloud.machine.qemu import Machine


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    server = Server(Machine(tmp_path_factory.mktemp("machine")))
    try:
        server.boot()
        yield server
    finally:
        server.machine.power_off()


@pytest.fixture
def server(booted):
    """The one machine, with a sound drive, an empty BMC log and a new service."""
    booted.warn_of_drive(0)
    booted.clear_bmc_log()
    booted.start_afresh()
    yield booted
    print(booted.machine.console[-4000:])
