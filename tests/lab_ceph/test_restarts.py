"""A guest that is restarted after a move is connected to its network again."""

from tests.lab_ceph.test_drain import SLOW_COPY
from tools.labcloud.ceph_profile.servers import Kind
from tools.labcloud.waiting import until


def test_a_guest_answers_after_an_aborted_migration_and_a_reboot(site):
    site.restart(site.source.name, SLOW_COPY)
    server = site.boot_one(Kind.RBD_ROOT, 3)
    request = {"host": site.destination.name, "block_migration": "auto"}
    site.act(server.id, "os-migrateLive", request)

    until(lambda: server.id in site.destination.guests(), "the copy to begin")
    until(lambda: site.last_status(server) == "running", "the migration to run")
    (migration,) = site.migrations(server.id)
    site.compute("DELETE", f"/servers/{server.id}/migrations/{migration['id']}")
    # After the rollback, Nova 34 puts the server of an operator's migration into ERROR.
    until(lambda: site.server(server.id)["status"] == "ERROR", "the rollback")
    site.act(server.id, "os-resetState", {"state": "active"})
    site.await_sound([server], site.source)

    site.act(server.id, "reboot", {"type": "HARD"})
    until(lambda: site.boots(server) == 2, "the second boot")
    site.await_sound([server], site.source, timeout=60)
