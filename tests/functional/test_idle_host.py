"""A healthy host asks no more of the cloud than stock nova-compute does."""

import collections
import threading
from unittest import mock

import sqlalchemy
from nova import context, objects

from nova_uniserver.compat import abilities
from tests.functional import releases


@releases.CLAIMS
def test_its_periodic_tasks_read_no_more_than_novas(open_site):
    site = open_site(1)
    site.add("stock", stock=True)
    thread, statements = threading.get_ident(), []

    def record(connection, cursor, statement, *_):
        if statement.startswith("SELECT") and threading.get_ident() == thread:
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


def test_a_report_without_news_does_not_save_the_node(site):
    site.boot(3, host="a")
    manager, admin = site.machines["a"].manager, context.get_admin_context()
    for _ in range(2):
        manager.update_available_resource(admin)
    with mock.patch.object(
        objects.ComputeNode, "save", autospec=True, side_effect=objects.ComputeNode.save
    ) as save:
        for _ in range(3):
            manager.update_available_resource(admin)
    # Ocata's hosts date each list of guests.
    assert save.called is not abilities.CLAIMS
