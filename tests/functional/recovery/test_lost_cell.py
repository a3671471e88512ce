"""The database of one cell is lost while a host dies in another."""

import contextlib

import pytest
import sqlalchemy
from nova import context
from nova.compute import api
from oslo_db.exception import DBError

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo.cloud import WATCHFUL
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.recovery.cluster import Cluster
from tests.functional.site import Site


class TwoCells(Cluster):
    def __init__(self):
        Site.__init__(self, WATCHFUL, cells=2)
        self._booting = []

    @contextlib.contextmanager
    def without_the_other_cell(self):
        """That cell comes first when Nova searches them in turn."""
        lost, outage = self._nova.cell_mappings["cell2"], [True]

        def fail(connection, cursor, statement, *_):
            if outage:
                raise DBError("the connection is lost")

        with context.target_cell(context.get_admin_context(), lost) as target:
            engine = target.db_connection.writer.get_engine()
        sqlalchemy.event.listen(engine, "before_cursor_execute", fail)
        api.load_cells()
        with pytest.MonkeyPatch.context() as patch:
            order = sorted(api.CELLS, key=lambda cell: cell.uuid != lost.uuid)
            patch.setattr(api, "CELLS", order)
            try:
                yield
            finally:
                outage.clear()


@releases.CELLS
def test_a_host_is_fenced_evacuated_and_released_beside_a_lost_cell():
    with TwoCells() as cluster:
        cluster.add("a")
        cluster.add("b")
        server = cluster.boot(3, host="a")
        cluster.watch()
        with cluster.without_the_other_cell():
            (provider,) = cluster.admin.placement.find([("name", "b")])
            cluster.die("a")
            cluster.await_event(Kind.EVACUATED, server=server)
            assert cluster.await_evacuation(server) == "b"
            assert ComputeApi(cluster.admin.access).host_of(provider) == "b"
            cluster.power_on("a")
            cluster.await_rejoined("a")
        cluster.await_true_allocations()


def test_a_server_whose_request_times_out_holds_up_no_other(open_cluster, monkeypatch):
    cluster = open_cluster(2)
    first, second = cluster.fill("a", 3, 0)
    call = ComputeApi.call

    def time_out(api, method, path, body=None):
        if api.access is not cluster.admin.access and f"/servers/{first}" in path:
            raise Unreachable("the compute API: Gateway Timeout (HTTP 504)")
        return call(api, method, path, body)

    cluster.watch()
    with monkeypatch.context() as patch:
        patch.setattr(ComputeApi, "call", time_out)
        cluster.die("a")
        cluster.await_event(Kind.EVACUATING, server=second)
        cluster.await_evacuation(second)
    cluster.await_evacuation(first)
