"""The fixtures of the embedded cloud, as they are in the newer releases.

The demo does not run on Ocata. The tests do, and replace the three public names.
"""

import contextlib
import functools
import importlib.metadata
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import fixtures
from nova import test
from nova.tests import fixtures as nova_fixtures
from nova.virt import fake
from oslo_config import cfg
from oslo_db.sqlalchemy import enginefacade

from nova_uniserver.compat import threads


@functools.cache
def _paste_file() -> str:
    files = importlib.metadata.files("nova") or ()
    return next(str(f.locate()) for f in files if f.name == "api-paste.ini")


class NovaFixtures(test.TestCase):
    def setUp(self) -> None:
        self.flags(api_paste_config=_paste_file(), group="wsgi")
        super().setUp()
        if not (threads.green() or hasattr(nova_fixtures, "DatabaseWriteLock")):
            self._take_turns_at_each_database()
        if "response_validation" in cfg.CONF.api:
            self.flags(response_validation="ignore", group="api")

    def _take_turns_at_each_database(self) -> None:
        """Serialize transactions, as fixtures for eventlet share one connection."""
        managers = enginefacade._TransactionContextManager
        transaction = managers._transaction_scope
        locks: dict[Any, Any] = {}

        @contextlib.contextmanager
        def in_turn(manager: Any, context: Any) -> Iterator[Any]:
            with (
                locks.setdefault(manager._factory, threading.RLock()),
                transaction(manager, context) as session,
            ):
                yield session

        self.patch(managers, "_transaction_scope", in_turn)

    def load_apis(self, session: Any) -> tuple[Any, Any]:
        """Return compute and placement, as WSGI applications that trust any caller."""
        from nova.api.openstack import wsgi_app
        from nova.tests.functional.fixtures import PlacementFixture
        from placement import deploy

        self.useFixture(nova_fixtures.RealPolicyFixture())
        self.images = self.useFixture(nova_fixtures.GlanceFixture(self)).images
        self.cinder = self.useFixture(nova_fixtures.CinderFixture(self))
        placement = self.useFixture(PlacementFixture())
        with fixtures.MonkeyPatch(
            "keystonemiddleware.auth_token.filter_factory",
            lambda *args, **kwargs: lambda app: app,
        ):
            paste = f"config:{cfg.CONF.wsgi.api_paste_config}"
            compute = wsgi_app.deploy.loadapp(paste, name="osapi_compute")
        wsgi_app._setup_service(cfg.CONF.host, "osapi_compute")
        return compute, deploy.loadapp(placement.conf_fixture.conf)


class FakeDriver(fake.FakeDriver):
    def name_node(self, name: str) -> None:
        self._set_nodes([name])


def creation(body: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a request for a server or a group as this release takes it."""
    return body
