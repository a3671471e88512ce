"""The devstack plug-in configures a lab's services as ours, and as stock Nova again.

devstack's own functions and systemd are stand-ins. The services are real, and start
with the commands and the files that the plug-in writes.
"""

import subprocess

import pytest

from tests.lab.site import Site
from tests.unit.devstack import node as devstack
from tools.labcloud import configs, lab
from tools.labcloud.control import RECOVERY
from tools.labcloud.host import SERVICE
from tools.labcloud.node import ENVIRONMENT
from tools.labcloud.plan import BIN, HOME, ROOT, Plan, write_ini
from tools.labcloud.waiting import until
from tools.labcloud.wsgi import DEVSTACK_PREFIXES

# devstack names the filters, and the plug-in adds to that list.
FILTERS = {"filter_scheduler": {"enabled_filters": "ComputeFilter,SameHostFilter"}}
PROGRAMS = ("compute", "scheduler", "recovery")


class Stacked(devstack.Node):
    """A node of the lab, with its nova.conf as it would be without our options."""

    def __init__(self, plan, machine, services, nova_conf):
        keystone = plan.url("keystone").removesuffix("/v3")
        super().__init__(HOME / "devstack" / machine.name, keystone)
        self.machine = machine
        self.env |= {
            "ENABLED_SERVICES": services,
            "SERVICE_PASSWORD": plan.secret("uniserver"),
            "UNISERVER_INJECTOR": "empty",
        }
        for name in (f"nova-uniserver-{each}" for each in PROGRAMS):
            (self.bin / name).symlink_to(BIN / name)
        stock = {
            group: {name: values[-1] for name, values in options.items()}
            for group, options in devstack.read(nova_conf).items()
            if not group.startswith("uniserver")
        }
        write_ini(self.root / "etc/nova.conf", stock, FILTERS)

    def attempt(self, *command):
        variables = [f"{name}={value}" for name, value in self.env.items()]
        inside = self.machine.inside(["env", "-C", self.root, *variables, *command])
        return subprocess.run(inside, env=ENVIRONMENT, capture_output=True, text=True)


@pytest.fixture
def site():
    with lab.running(Plan.new(2)) as plan:
        site = Site(plan)
        for service in ("scheduler", *RECOVERY):
            site.control.stop(service)
        for host in site.hosts.values():
            host.stop(SERVICE)
        advertise_as_devstack_does(site.admin)
        yield site


def advertise_as_devstack_does(admin):
    """Let the public endpoints have devstack's paths."""
    endpoints = admin.call("identity", "GET", "/endpoints")["endpoints"]
    for service in admin.call("identity", "GET", "/services")["services"]:
        own = {e["interface"]: e for e in endpoints if e["service_id"] == service["id"]}
        scheme, _, address, *path = own["internal"]["url"].split("/")
        prefix = DEVSTACK_PREFIXES.get(service["type"], "")
        body = {"endpoint": {"url": "/".join([f"{scheme}//{address}{prefix}", *path])}}
        admin.call("identity", "PATCH", f"/endpoints/{own['public']['id']}", body)


def test_a_stacked_cloud_drains_evicts_and_restores_and_is_stock_afterwards(site):
    plan, control = site.plan, site.control
    controller = Stacked(plan, control, "keystone,n-api,n-sch", configs.path("nova"))
    hosts = {
        name: Stacked(plan, host, "n-cpu,placement-client", host.home / "nova.conf")
        for name, host in site.hosts.items()
    }
    for each in (controller, *hosts.values()):
        each.run("stack")
    for each in hosts.values():
        assert "uniserver_auth" not in each.ini("nova-cpu.conf")
    control.start_nova("scheduler", controller.command("n-sch"))
    control.start_nova(RECOVERY[0], controller.command("uniserver-recovery"))
    for each in hosts.values():
        each.machine.start_nova(SERVICE, each.command("n-cpu"))

    (valuable,) = site.boot(3, host="host1")
    (victim,) = site.boot(0, host="host2")
    before = site.console(valuable)[-1]
    site.fill("host2")
    script, data = ROOT / "devstack/host-errors", hosts["host1"].root / "data/uniserver"
    assert not hosts["host1"].attempt(script, data, "inject", "host1").returncode
    assert site.await_rescue(valuable, "host1", before) == "host2"
    assert site.await_idle(victim)["status"] == "SHELVED_OFFLOADED"
    site.free("host2")
    until(lambda: site.server(victim)["status"] == "ACTIVE", "the victim's restore")

    for service in ("scheduler", RECOVERY[0]):
        control.stop(service)
    for each in (*hosts.values(), controller):
        each.machine.stop(SERVICE)
        each.run("run_phase unstack; run_phase clean")
    assert controller.command("n-sch")[0].endswith("/nova-scheduler")
    for each in hosts.values():
        assert each.command("n-cpu")[0].endswith("/nova-compute")
        assert not [name for name in each.ini("nova-cpu.conf") if "uniserver" in name]
    stock = ["nova-scheduler", f"--config-file={controller.root}/etc/nova.conf"]
    control.start_nova("scheduler", stock)
    stock = ["nova-compute", f"--config-file={hosts['host2'].root}/etc/nova-cpu.conf"]
    site.hosts["host2"].start_nova(SERVICE, stock)
    (later,) = site.boot(2, host="host2")
    assert site.running_on(later) == ["host2"]
