"""A host dies while servers with their disks in Ceph move in a cold migration."""

import pytest

from tools.labcloud.client import TASK
from tools.labcloud.waiting import until


def migrate(site, servers):
    for each in servers:
        site.act(each.id, "migrate", {"host": site.destination.name})


def await_state(site, servers, status, task):
    def reached(server):
        found = site.server(server.id)
        return (found["status"], found[TASK]) == (status, task)

    until(lambda: all(map(reached, servers)), f"{status} with the task {task}")


@pytest.fixture(autouse=True)
def nothing_of_the_move_remains(site, servers):
    yield
    for host in site.hosts.values():
        if not host.on:
            site.revive(host)
    site.await_sound(servers)

    def leftovers():
        images = ["/".join(each.rbd_image("vda")) for each in servers]
        snapshots = [site.control.output(["rbd", "snap", "ls", i]) for i in images]
        folders = [list(h.home.glob("disks/*_resize")) for h in site.hosts.values()]
        return any(snapshots) or any(folders)

    until(lambda: not leftovers(), "the snapshots and the old folders to go", 120)


def test_the_source_dies_while_it_hands_the_servers_over(site, servers):
    with site.frozen(site.destination, "sshd"):
        migrate(site, servers)
        await_state(site, servers, "RESIZE", "resize_migrating")
        site.kill(site.source)
    site.await_sound(servers)


def test_the_destination_dies_while_it_starts_the_servers(site, servers):
    with site.frozen(site.destination, "sshd"):
        migrate(site, servers)
        await_state(site, servers, "RESIZE", "resize_migrating")
        site.destination.signal("libvirtd", "STOP")
    await_state(site, servers, "RESIZE", "resize_finish")
    site.kill(site.destination)
    site.await_sound(servers)


def test_the_destination_dies_before_the_move_is_confirmed(site, servers):
    migrate(site, servers)
    await_state(site, servers, "VERIFY_RESIZE", None)
    until(lambda: all(map(site.checks.answers, servers)), "the guests to boot")
    site.kill(site.destination)
    site.await_sound(servers)
