"""A host dies without warning."""

from tempest import config
from tempest.lib import decorators

from nova_uniserver.tempest_plugin.base import HIGHEST, FailingHostTest

CONF = config.CONF


@decorators.serial
class DeadHostTest(FailingHostTest):
    commands = ("kill_command", "boot_command", "repair_command")

    @decorators.idempotent_id("5b0f7c52-0d0e-4f6b-9c58-6a1e3f9d27b4")
    def test_its_server_is_evacuated_and_it_rejoins_unreliable(self) -> None:
        if "SHARED_DISKS" not in self.marks()[self.host]:
            self.skipTest(f"{self.host} keeps its disks to itself")
        if self.count_servers(self.host):
            self.skipTest("no Reliable host is without servers")
        server = self.boot(HIGHEST, host=self.host)

        self.addCleanup(self.change_host, CONF.uniserver.repair_command, "RELIABLE")
        self.run_command(CONF.uniserver.kill_command)
        try:
            self.wait(lambda: self.get_host_for_server(server) != self.host, "recovery")
            self.await_status(server, "ACTIVE")
        finally:
            # A host that is still forced down shows no state.
            self.change_host(CONF.uniserver.boot_command, "UNRELIABLE")
