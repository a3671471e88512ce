"""Placement and the drain, around a host that has turned Unreliable."""

from tempest import config
from tempest.lib import decorators

from nova_uniserver.tempest_plugin.base import HIGHEST, LOWEST, FailingHostTest

CONF = config.CONF


@decorators.serial
class UnreliableHostTest(FailingHostTest):
    @decorators.idempotent_id("eece44e1-fec9-4329-a3ee-2f83be454a9b")
    def test_priority_decides_the_host(self) -> None:
        self.make_unreliable()
        marks = self.marks()

        high = self.get_host_for_server(self.boot(HIGHEST))
        self.assertNotIn("UNRELIABLE", marks[high])
        low = self.get_host_for_server(self.boot(LOWEST))
        self.assertNotIn("UNRELIABLE", marks[low])
        self.boot(LOWEST, host=self.host)

        refused = self.server(self.boot(HIGHEST, "ERROR", host=self.host))
        self.assertIn("No valid host", refused["fault"]["message"])

    @decorators.idempotent_id("f1f285ae-5cf5-4e8b-a39a-cbd4206b4f12")
    def test_high_priority_is_drained_and_low_stays(self) -> None:
        if not CONF.compute_feature_enabled.live_migration:
            self.skipTest("[compute-feature-enabled] live_migration is off")
        high = self.boot(HIGHEST, host=self.host)
        low = self.boot(LOWEST, host=self.host)

        self.make_unreliable()

        self.wait(lambda: self.get_host_for_server(high) != self.host, "the drain")
        self.await_status(high, "ACTIVE")
        self.assertNotIn("UNRELIABLE", self.marks()[self.get_host_for_server(high)])
        self.assertEqual(self.host, self.get_host_for_server(low))
        self.assertEqual("ACTIVE", self.server(low)["status"])
