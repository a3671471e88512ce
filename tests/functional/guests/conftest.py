import pytest
from nova import context, objects

from nova_uniserver.compat import abilities
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.health import guests_watch
from tests.functional.guests.qemu import QemuMachine

OPTIONS = {"uniserver_guests": {"boot_time": 0, "watch_interval": 0.05}}


class Host:
    """Host a of a cloud, with the shorthand that the tests of its guests share."""

    def __init__(self, site, options):
        self.site = site
        self.machine = site.start(QemuMachine("a"), options)

    def boot(self, **more):
        return self.site.boot(2, host="a", **more)

    def entries(self, server):
        """Our entries in the server's actions, without their prefix, oldest first."""
        ours = (a for a in self.site.actions(server) if a.startswith("uniserver_"))
        return [each.removeprefix("uniserver_") for each in ours]

    def set_task(self, server, task):
        instance = objects.Instance.get_by_uuid(context.get_admin_context(), server)
        instance.task_state = task
        instance.save()

    def sync_power(self, server):
        """Do what Nova does 15 s after a guest has stopped."""
        admin, manager = context.get_admin_context(), self.machine.manager
        instance = objects.Instance.get_by_uuid(admin, server)
        manager._sync_instance_power_state(
            admin, instance, manager._get_power_state(instance)
        )

    def audit(self):
        self.machine.manager.update_available_resource(context.get_admin_context())

    def await_looks(self, looks=3):
        goal = self.machine.looks + looks
        wait_until(lambda: self.machine.looks >= goal, "looks for crashed guests")

    def await_probes(self, server, probes=40):
        """By default that takes twice the timeout of the tests' watches."""
        goal = self.machine.probes[server] + probes
        wait_until(lambda: self.machine.probes[server] >= goal, "probes")


@pytest.fixture
def open_host(open_site, monkeypatch):
    if not abilities.CLAIMS:
        pytest.skip("this release does not restart guests")
    monkeypatch.setattr(guests_watch, "MIN_TIMEOUT", 1)
    return lambda options=None: Host(open_site(0, OPTIONS), options)


@pytest.fixture
def host(open_host):
    return open_host()
