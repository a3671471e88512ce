"""Nova's databases, API and conductor and placement, from their test fixtures.

The test doubles of oslo poll, or start afresh for each job. On releases that run on
threads, three patches make them cost little while idle.
"""

import contextlib
import logging
import threading
import types
import weakref
from collections.abc import Mapping
from typing import Any

import futurist
import sqlalchemy
from nova.servicegroup import api as servicegroup
from nova.tests import fixtures as nova_fixtures
from oslo_db.sqlalchemy import engines
from oslo_messaging._drivers import impl_fake

from nova_uniserver.compat import abilities, embedded, threads
from nova_uniserver.demo import endpoints


class ControlPlane(embedded.NovaFixtures):
    """Starts the control plane. It is a test case because Nova's fixtures need one."""

    __test__ = False

    def __init__(
        self, apis: endpoints.Endpoints, cells: int, defaults: Mapping[str, Any]
    ) -> None:
        """Take the options of [DEFAULT], which some services read as they start."""
        super().__init__("setUp")
        self._endpoints, self.NUMBER_OF_CELLS = apis, cells
        self._defaults = defaults

    def setUp(self) -> None:
        self._choose_cells_by_context_alone()
        if not threads.green():
            self._pool_connections()
            self._reuse_threads()
            self._deliver_messages_at_once()
        super().setUp()
        # The fixture formats every debug message, only to discard it.
        logging.getLogger().setLevel(logging.INFO)
        self.neutron = self.useFixture(nova_fixtures.NeutronFixture(self))
        self.useFixture(nova_fixtures.AllServicesCurrent())
        self.flags(**self._defaults)
        self.flags(driver=["noop"], group="oslo_messaging_notifications")
        self.patch(servicegroup, "INITIAL_REPORTING_DELAY", 0)
        compute, placement = self.load_apis(endpoints.login(endpoints.NOVA))
        if abilities.CLAIMS:
            self._add_missing_lists()
        self.addCleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(self._endpoints.serving(compute, placement, self.images))
        self.conductor = self.start_service("conductor")

    def _choose_cells_by_context_alone(self) -> None:
        """Choose cells as production does. The fixture's global choice deadlocks."""

        def target(cells: Any, context: Any, mapping: Any) -> Any:
            return cells._real_target_cell(context, mapping)

        def database(cells: Any, context: Any) -> Any:
            return getattr(context, "db_connection", None) or cells._default_ctxt_mgr

        self.patch(nova_fixtures.CellDatabases, "_wrap_target_cell", target)
        self.patch(nova_fixtures.CellDatabases, "_wrap_get_context_manager", database)

    def _add_missing_lists(self) -> None:
        """Let Nova's fixtures list a port's bindings and a server's attachments."""

        def list_port_bindings(port: str) -> dict[str, Any]:
            bindings = self.neutron._port_bindings[port].items()
            return {"bindings": [{**each, "host": host} for host, each in bindings]}

        def get(path: str) -> tuple[None, dict[str, Any]]:
            listed = {"attachments": _attachments(self.cinder)}
            return None, {"volume": listed} if path.startswith("/volumes/") else listed

        self.neutron.list_port_bindings = list_port_bindings
        client = types.SimpleNamespace(client=types.SimpleNamespace(get=get))
        self.stub_out("nova.volume.cinder.cinderclient", lambda *args, **more: client)

    def _pool_connections(self) -> None:
        """Keep connections open, since SQLite parses the schema for each new one."""
        choose_arguments = engines._init_connection_args

        def pooled(url: Any, arguments: dict[str, Any], *more: Any) -> None:
            choose_arguments(url, arguments, *more)
            if arguments.get("poolclass") is sqlalchemy.NullPool:
                arguments.update(
                    poolclass=sqlalchemy.QueuePool,
                    pool_size=0,
                    pool_use_lifo=True,
                    pool_pre_ping=False,
                    pool_events=[(_never_wait_for_the_disk, "connect")],
                )

        self.patch(engines, "_init_connection_args", pooled)
        # It sleeps after each transaction, so that other green threads can run.
        self.patch(engines, "_thread_yield", lambda *args: None)
        listener = sqlalchemy.Engine, "begin", _begin
        sqlalchemy.event.listen(*listener)
        self.addCleanup(sqlalchemy.event.remove, *listener)

    def _reuse_threads(self) -> None:
        """Start a pool's next thread only when the others are busy, and end them all.

        Nobody shuts down the pool of a service's timer, so its thread would poll for
        work long after its cloud has gone.
        """
        executors = futurist.ThreadPoolExecutor
        create, grow = executors.__init__, executors._maybe_spin_up
        pools = weakref.WeakSet[Any]()

        def create_and_note(pool: Any, *args: Any, **kwargs: Any) -> None:
            create(pool, *args, **kwargs)
            pools.add(pool)

        def shut_all_down() -> None:
            for pool in list(pools):
                pool.shutdown(wait=False)

        def grow_if_busy(pool: Any) -> bool:
            busy = pool._work_queue.unfinished_tasks >= len(pool._workers)
            return busy and grow(pool)

        self.addCleanup(shut_all_down)
        self.patch(executors, "__init__", create_and_note)
        self.patch(executors, "_maybe_spin_up", grow_if_busy)

    def _deliver_messages_at_once(self) -> None:
        """Wake the RPC servers when a message is sent. They would poll every 50 ms."""
        changed = threading.Condition()
        poll = impl_fake.FakeListener.poll

        def wait_for_message(listener: Any, **batch: Any) -> Any:
            with changed:
                while not (found := poll(listener, timeout=0, **batch)):
                    if listener._stopped.is_set():
                        break
                    changed.wait()
                return found

        def waking(method: Any) -> Any:
            def call_and_wake(*args: Any, **kwargs: Any) -> None:
                method(*args, **kwargs)
                with changed:
                    changed.notify_all()

            return call_and_wake

        exchange, listener = impl_fake.FakeExchange, impl_fake.FakeListener
        self.patch(listener, "poll", wait_for_message)
        self.patch(listener, "stop", waking(listener.stop))
        self.patch(exchange, "deliver_message", waking(exchange.deliver_message))

    def _clear_attrs(self) -> None:
        """Do nothing, since Nova would empty this object before its clean-ups end."""


def _attachments(cinder: Any) -> list[dict[str, Any]]:
    """Return all attachments, as the list or as a volume shows them."""
    return [
        {
            "id": each["id"],
            "attachment_id": each["id"],
            "instance": each["instance_uuid"],
            "volume_id": volume,
            "status": "attached" if connector else "reserved",
            "connection_info": connector and {"driver_volume_type": "fake"},
            "host_name": connector and connector.get("host"),
        }
        for volume, attachments in list(cinder.volume_to_attachment.items())
        for each in list(attachments.values())
        for connector in [each.get("connector")]
    ]


def _never_wait_for_the_disk(database: Any, record: Any) -> None:
    database.execute("PRAGMA synchronous = OFF")


def _begin(connection: Any) -> None:
    """Begin a transaction as oslo.db would, but without compiling a statement."""
    if connection.dialect.name == "sqlite":
        database = connection.connection.dbapi_connection
        if not database.in_transaction:
            database.execute("BEGIN")
        connection.info["in_transaction"] = True
