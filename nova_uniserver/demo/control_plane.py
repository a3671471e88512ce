"""Nova's databases, API and conductor and placement, from their test fixtures."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from nova.servicegroup import api as servicegroup
from nova.tests import fixtures as nova_fixtures
from oslo_messaging._drivers import impl_fake
from webob.dec import wsgify

from nova_uniserver.compat import abilities, embedded, threads
from nova_uniserver.demo import front, lists, plumbing
from nova_uniserver.demo.front import Front
from nova_uniserver.demo.glance import Glance


class ControlPlane(embedded.ControlPlane):
    """A test case only because Nova's fixtures need one to hang on."""

    __test__ = False

    def __init__(self, doors: Front, cells: int, defaults: Mapping[str, Any]) -> None:
        """The defaults are of [DEFAULT], which some services read as they start."""
        super().__init__("setUp")
        self._front, self.NUMBER_OF_CELLS = doors, cells
        self._defaults = defaults

    def setUp(self) -> None:
        self._choose_cells_by_context_alone()
        if not threads.green():
            self.useFixture(plumbing.PooledConnections())
            self.useFixture(plumbing.ReusedThreads())
            self.useFixture(plumbing.PromptMessages())
        super().setUp()
        # The fixture formats every debug message, only to discard it.
        logging.getLogger().setLevel(logging.INFO)
        self.neutron = self.useFixture(nova_fixtures.NeutronFixture(self))
        self.useFixture(nova_fixtures.AllServicesCurrent())
        self.flags(**self._defaults)
        self.flags(driver=["noop"], group="oslo_messaging_notifications")
        self.patch(servicegroup, "INITIAL_REPORTING_DELAY", 0)
        self._hold_messages_while_the_queue_is_down()
        doors = contextlib.ExitStack()
        self.addCleanup(doors.close)
        compute, placement = self.load_apis(front.login(front.NOVA))
        if abilities.CLAIMS:
            lists.add(self, self.neutron, self.cinder)
        self.glance = Glance(self.images)
        doors.enter_context(
            self._front.serving(
                compute, placement, wsgify(lambda asked: self.glance.answer(asked))
            )
        )
        self.conductor = self.start_service("conductor")

    def _choose_cells_by_context_alone(self) -> None:
        """As in production. The fixture's global "last cell" deadlocks threads."""

        def target(cells: Any, context: Any, mapping: Any) -> Any:
            return cells._real_target_cell(context, mapping)

        def database(cells: Any, context: Any) -> Any:
            return getattr(context, "db_connection", None) or cells._default_ctxt_mgr

        self.patch(nova_fixtures.CellDatabases, "_wrap_target_cell", target)
        self.patch(nova_fixtures.CellDatabases, "_wrap_get_context_manager", database)

    def _hold_messages_while_the_queue_is_down(self) -> None:
        send = impl_fake.FakeDriver._send

        def send_when_up(*args: Any, **kwargs: Any) -> Any:
            self._front.queue_up.wait()
            return send(*args, **kwargs)

        self.patch(impl_fake.FakeDriver, "_send", send_when_up)

    def _clear_attrs(self) -> None:
        """Nova would empty this object while its clean-ups still run."""
