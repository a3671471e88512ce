"""Nova's databases, API and conductor and placement, from their test fixtures."""

import importlib.metadata
import logging
from collections.abc import Mapping
from typing import Any

import fixtures
from nova import test
from nova.api.openstack import wsgi_app
from nova.servicegroup import api as servicegroup
from nova.tests import fixtures as nova_fixtures
from nova.tests.functional import fixtures as functional_fixtures
from oslo_config import cfg
from oslo_messaging._drivers import impl_fake
from placement import deploy

from nova_uniserver.demo.front import Front


class ControlPlane(test.TestCase):
    """A test case only because Nova's fixtures need one to hang on."""

    __test__ = False

    def __init__(self, front: Front, cells: int, defaults: Mapping[str, Any]) -> None:
        """The defaults are of [DEFAULT], which some services read as they start."""
        super().__init__("setUp")
        self._front, self.NUMBER_OF_CELLS = front, cells
        self._defaults = defaults

    def setUp(self) -> None:
        self.flags(api_paste_config=_paste_config(), group="wsgi")
        self._choose_cells_by_context_alone()
        super().setUp()
        # The fixture formats every debug message, only to discard it.
        logging.getLogger().setLevel(logging.INFO)
        self.useFixture(nova_fixtures.RealPolicyFixture())
        self.useFixture(nova_fixtures.NeutronFixture(self))
        self.glance = self.useFixture(nova_fixtures.GlanceFixture(self))
        self.useFixture(nova_fixtures.CinderFixture(self))
        self.useFixture(nova_fixtures.AllServicesCurrent())
        self.flags(**self._defaults)
        self.flags(driver=["noop"], group="oslo_messaging_notifications")
        self.patch(servicegroup, "INITIAL_REPORTING_DELAY", 0)
        self._hold_messages_while_the_queue_is_down()
        placement = self.useFixture(functional_fixtures.PlacementFixture())
        self.enterContext(
            self._front.serving(
                self._compute_api(), deploy.loadapp(placement.conf_fixture.conf)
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

    def _compute_api(self) -> Any:
        # The front door has checked the token already.
        with fixtures.MonkeyPatch(
            "keystonemiddleware.auth_token.filter_factory",
            lambda *args, **kwargs: lambda app: app,
        ):
            app = wsgi_app.deploy.loadapp(
                f"config:{_paste_config()}", name="osapi_compute"
            )
        wsgi_app._setup_service(cfg.CONF.host, "osapi_compute")
        return app

    def _hold_messages_while_the_queue_is_down(self) -> None:
        send = impl_fake.FakeDriver._send

        def send_when_up(*args: Any, **kwargs: Any) -> Any:
            self._front.queue_up.wait()
            return send(*args, **kwargs)

        self.patch(impl_fake.FakeDriver, "_send", send_when_up)

    def _clear_attrs(self) -> None:
        """Nova would empty this object while its clean-ups still run."""


def _paste_config() -> str:
    files = importlib.metadata.files("nova") or ()
    return next(str(file.locate()) for file in files if file.name == "api-paste.ini")
