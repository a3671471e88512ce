"""Volumes that are shared or encrypted, and the guest's own services."""

from tools.labcloud import population
from tools.labcloud.ceph_profile.servers import Kind
from tools.labcloud.waiting import until


def test_a_shared_volume_stays_attached_to_the_server_that_does_not_move(site):
    volume = site.checks.create_volume(volume_type=population.MULTIATTACH)
    moving = site.boot_one(Kind.ATTACHED_VOLUME, 3, volume=volume)
    staying = site.boot_one(Kind.ATTACHED_VOLUME, 0, volume=volume)

    site.drain()
    site.await_sound([moving], site.destination)
    site.await_sound([staying], site.source)

    site.enable(site.spare)
    site.kill(site.destination)
    site.await_sound([moving], site.spare)
    site.revive(site.destination)
    site.await_sound([moving, staying])


def test_an_encrypted_volume_is_migrated_and_evacuated(site):
    volume = site.checks.create_volume(volume_type=population.ENCRYPTED)
    server = site.boot_one(Kind.ATTACHED_VOLUME, 3, volume=volume)

    site.drain()
    site.await_sound([server], site.destination)

    site.enable(site.spare)
    site.kill(site.destination)
    site.await_sound([server], site.spare)


def test_stopped_servers_are_cold_migrated_and_the_migrations_confirmed(site, servers):
    site.restart_recovery({"uniserver_drain": {"cold_migration": True}})
    for each in servers:
        site.act(each.id, "os-stop")
    for each in servers:
        assert site.await_idle(each.id)["status"] == "SHUTOFF"

    site.drain()
    for each in servers:
        until(lambda s=each: site.last_status(s) == "confirmed", "a confirmation")
        assert site.await_idle(each.id)["status"] == "SHUTOFF"
        site.act(each.id, "os-start")
    site.await_sound(servers, site.destination)


def test_the_guest_agent_answers(site, servers):
    ping = '{"execute": "guest-ping"}'
    answer = site.source.output(["virsh", "qemu-agent-command", servers[0].id, ping])
    assert answer.strip() == '{"return":{}}'
