"""Connection pools, thread pools and a message queue that cost little while idle.

The test doubles of oslo poll, or start afresh for each job. These fixtures are for
releases that run on threads.
"""

import threading
import weakref
from typing import Any

import fixtures
import futurist
import sqlalchemy
from oslo_db.sqlalchemy import engines
from oslo_messaging._drivers import impl_fake


class PooledConnections(fixtures.Fixture):
    """Keeps connections open, since SQLite parses the whole schema for each new one."""

    def _setUp(self) -> None:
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

        self.useFixture(
            fixtures.MockPatchObject(engines, "_init_connection_args", pooled)
        )
        # It sleeps after each transaction, so that other green threads can run.
        self.useFixture(
            fixtures.MockPatchObject(engines, "_thread_yield", lambda *args: None)
        )
        listener = sqlalchemy.Engine, "begin", _begin
        sqlalchemy.event.listen(*listener)
        self.addCleanup(sqlalchemy.event.remove, *listener)


def _never_wait_for_the_disk(database: Any, record: Any) -> None:
    database.execute("PRAGMA synchronous = OFF")


def _begin(connection: Any) -> None:
    """Begin a transaction as oslo.db would, but without compiling a statement."""
    if connection.dialect.name == "sqlite":
        database = connection.connection.dbapi_connection
        if not database.in_transaction:
            database.execute("BEGIN")
        connection.info["in_transaction"] = True


class ReusedThreads(fixtures.Fixture):
    """Starts a pool's next thread only when the others are busy, and ends them all.

    Nobody shuts down the pool of a service's timer, so its thread would poll for work
    long after its cloud has gone.
    """

    def _setUp(self) -> None:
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
        self.useFixture(
            fixtures.MockPatchObject(executors, "__init__", create_and_note)
        )
        self.useFixture(
            fixtures.MockPatchObject(executors, "_maybe_spin_up", grow_if_busy)
        )


class PromptMessages(fixtures.Fixture):
    """Wakes the RPC servers when a message is sent. They would poll every 50 ms."""

    def _setUp(self) -> None:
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
        for owner, name, method in (
            (listener, "poll", wait_for_message),
            (listener, "stop", waking(listener.stop)),
            (exchange, "deliver_message", waking(exchange.deliver_message)),
        ):
            self.useFixture(fixtures.MockPatchObject(owner, name, method))
