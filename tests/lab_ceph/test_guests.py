"""A Linux guest panics, hangs or powers off."""

import contextlib
import uuid

import pytest

from tests.lab.test_guests import await_stop, entries
from tools.labcloud.ceph_profile.servers import Kind
from tools.labcloud.waiting import until


def await_restart(site, server, reasons):
    """The guest has booted once more for each reason, and has lost no write."""
    until(lambda: site.boots(server) == len(reasons) + 1, "its next boot", 180)
    site.await_sound([server], site.source)
    assert entries(site, server.id) == [f"uniserver_restart_{r}" for r in reasons]


@contextlib.contextmanager
def with_watchdog(site, action):
    flavor = f"watchdog-{uuid.uuid4()}"
    site.admin.add_flavor(flavor, 2, 1, 192)
    specs = {"extra_specs": {"hw:watchdog_action": action}}
    site.compute("POST", f"/flavors/{flavor}/os-extra_specs", specs)
    try:
        server = site.checks.boot(Kind.RBD_ROOT, flavor, host=site.source.name)
        site.watched.add(server.id)
        site._servers.append(server.id)
        site.await_sound([server])
        yield server
    finally:
        site.compute("DELETE", f"/flavors/{flavor}")


@pytest.mark.core
def test_a_panic_and_a_crash_are_restarted_and_a_poweroff_is_not(site):
    server = site.boot_one(Kind.ATTACHED_VOLUME, 2)

    site.source.panic_guest(server.id)
    await_restart(site, server, ["panic"])
    site.source.kill_guest(server.id)
    await_restart(site, server, ["panic", "crash"])

    site.source.power_off_guest(server.id)
    await_stop(site, server.id)
    assert entries(site, server.id)[2:] == ["stop"]


def test_a_server_with_an_encrypted_volume_is_restarted_without_its_owner(site):
    volume = site.checks.create_volume(volume_type="encrypted")
    server = site.boot_one(Kind.ATTACHED_VOLUME, 2, volume=volume)
    site.source.kill_guest(server.id)
    await_restart(site, server, ["crash"])


def test_a_watchdogs_reset_is_listed_and_its_poweroff_is_respected(site):
    with with_watchdog(site, "reset") as reset, with_watchdog(site, "poweroff") as off:
        site.source.hang_guest(reset.id)
        site.source.hang_guest(off.id)

        await_restart(site, reset, ["watchdog"])
        await_stop(site, off.id)
        assert entries(site, off.id) == ["stop"]


def test_a_watched_guest_is_reset_when_it_hangs(site):
    site.restart(site.source.name, {"uniserver_guests": {"boot_time": 40}})
    servers = {
        mode: site.boot_one(
            Kind.RBD_ROOT,
            2,
            metadata={"uniserver:watch": mode, "uniserver:watch_timeout": "15"},
        )
        for mode in ("agent", "output")
    }
    for server in servers.values():
        site.source.hang_guest(server.id)

    for mode, server in servers.items():
        await_restart(site, server, [f"hang_{mode}"])
