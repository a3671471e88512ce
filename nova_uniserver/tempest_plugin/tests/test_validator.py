"""The compute API checks our extra spec."""

from tempest.lib import decorators, exceptions

from nova_uniserver.tempest_plugin.base import EXTRA_SPEC, UniServerTest


class ValidatorTest(UniServerTest):
    @decorators.idempotent_id("e7e0cca8-68b5-441f-bdb0-1817ab07b649")
    def test_each_priority_is_accepted(self) -> None:
        for priority in range(4):
            found = self.admin_flavors_client.show_flavor(self.flavor(priority))
            self.assertEqual(str(priority), found["flavor"]["extra_specs"][EXTRA_SPEC])

    @decorators.attr(type="negative")
    @decorators.idempotent_id("7541801e-5bf7-4ec6-aba1-8ebd4b7b928a")
    def test_a_bad_value_or_key_is_refused(self) -> None:
        flavor = self.flavor(None)
        for key, value in (
            (EXTRA_SPEC, "4"),
            (EXTRA_SPEC, "-1"),
            (EXTRA_SPEC, "high"),
            ("uniserver:prority", "2"),
        ):
            self.assertRaises(
                exceptions.BadRequest,
                self.admin_flavors_client.set_flavor_extra_spec,
                flavor,
                **{key: value},
            )
