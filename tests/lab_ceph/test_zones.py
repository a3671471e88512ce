"""With cross_az_attach = false, a server stays in the zone of its volumes."""

import pytest

from tools.labcloud import configs
from tools.labcloud.client import HOST
from tools.labcloud.waiting import until

ZONED = {"cinder": {"cross_az_attach": False}}


@pytest.fixture
def upcalls(site):
    """Let the cell's conductor read the API's database, as Nova's zone check needs."""

    def configure(options):
        configs.write_all(site.plan, options)
        site.control.stop("cell-conductor")
        site.control.start("cell-conductor")

    configure({"api_database": configs.database_group("nova_api")})
    yield
    configure({})


@pytest.fixture
def zones(site, upcalls, servers, kept):
    """Put the destination into a zone of its own. Only the hosts have the option."""
    fields = {"name": "far", "availability_zone": "far"}
    zone = site.admin.create("compute", "/os-aggregates", "aggregate", **fields)
    path, host = f"/os-aggregates/{zone['id']}", {"host": site.destination.name}
    site.compute("POST", f"{path}/action", {"add_host": host})
    for name in site.hosts:
        site.restart(name, ZONED)
    yield
    # Nova lets only an empty host change its zone.
    site.delete(kept)
    kept.clear()
    until(lambda: not site.admin.servers_on(host["host"]), "the servers to go")
    site.compute("POST", f"{path}/action", {"remove_host": host})
    site.compute("DELETE", path)


def test_neither_a_drain_nor_an_evacuation_leaves_the_zone(site, servers, zones):
    free = [each for each in servers if not each.volumes]
    bound = [each for each in servers if each.volumes]
    earlier = site.migration_counts(bound)
    site.drain()
    site.await_sound(free, site.destination)
    site.await_failed_moves(bound, earlier)

    site.kill(site.source)
    site.await_failed_moves(bound, site.migration_counts(bound))
    assert {site.server(each.id)[HOST] for each in bound} == {site.source.name}
    site.enable(site.spare)
    site.await_sound(bound, site.spare)
    tried = {
        move["dest_compute"]
        for each in bound
        for move in site.migrations(each.id)[earlier[each.id] :]
    }
    assert site.destination.name not in tried
