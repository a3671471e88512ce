"""A healthy host reads no more from the cloud than stock nova-compute does."""

import collections
import threading

import sqlalchemy
from nova import context

from tests.functional import releases


@releases.CLAIMS
def test_its_periodic_tasks_read_no_more_than_novas(open_site):
    site = open_site(1)
    site.add("stock", stock=True)
    thread, statements = threading.get_ident(), []

    def record(connection, cursor, statement, *_):
        # The node's record is saved in each round, to show that its list is current.
        reads = statement.startswith("SELECT") and "compute_nodes" not in statement
        if reads and threading.get_ident() == thread:
            statements.append(" ".join(statement.split()))

    def one_round(host):
        manager = site._services[host].manager
        statements.clear()
        for _, task in manager._periodic_tasks:
            task(manager, context.get_admin_context())
        return collections.Counter(statements)

    for host in ("a", "stock"):
        site.boot(None, host=host)
        stopped = site.boot(None, host=host)
        site.admin.act(stopped, "os-stop")
        site.await_server(stopped, "SHUTOFF")
        one_round(host)
    listener = sqlalchemy.engine.Engine, "before_cursor_execute", record
    sqlalchemy.event.listen(*listener)
    try:
        ours, novas = one_round("a"), one_round("stock")
    finally:
        sqlalchemy.event.remove(*listener)
    assert novas
    assert not ours - novas
