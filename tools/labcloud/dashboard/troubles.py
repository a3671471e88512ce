"""Gives a new lab racks, servers and hosts in trouble, for a look at the panel."""

import math

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.conf.auth import Access
from nova_uniserver.status import controls, maintenance
from tools.labcloud import population
from tools.labcloud.client import Client
from tools.labcloud.host import Host
from tools.labcloud.plan import Plan
from tools.labcloud.waiting import until

#: It takes a failing host, a dead one, and one that receives their servers.
FEWEST_HOSTS = 3
_GPU = "CUSTOM_GPU"


def cause(plan: Plan) -> None:
    """Make host1 Unreliable and kill host2. Of six, pause one and empty another."""
    admin = Client(plan)
    api, image = ComputeApi(Access(admin.session)), population.image_ids(admin)[0]
    failing, dead, *others = plan.hosts
    _add_racks(admin, plan.hosts)
    _add_gpu(admin, failing)
    servers = [
        admin.boot(flavor, image, name=name, host=host)
        for name, flavor, host in (
            ("orders-db", "priority-3", failing),
            ("training", "gpu", failing),
            ("build-1", "priority-0", failing),
            ("billing-db", "priority-3", dead),
            ("shop-web", "priority-2", dead),
            ("cache", "priority-2", others[-1]),
        )
    ]
    for server in servers:
        admin.await_idle(server)
    Host(plan, failing).inject()
    until(lambda: dead in MarkStore(api).read().trust, "a fence device to be trusted")
    Host(plan, dead).kill()
    if len(others) > 3:
        maintenance.start(api, [others[-1]], "BIOS update")
        controls.pause(api, [others[-3]], 4 * 3600, "Recabling its switch port")
    until(lambda: not admin.servers_on(dead), f"{dead} to be evacuated")


def _add_racks(admin: Client, hosts: list[str]) -> None:
    size = math.ceil(len(hosts) / min(len(hosts) // 2 + 1, 4))
    for start in range(0, len(hosts), size):
        name = f"rack-{start // size + 1}"
        made = admin.create("compute", "/os-aggregates", "aggregate", name=name)
        path = f"/os-aggregates/{made['id']}/action"
        admin.call(
            "compute", "POST", path, {"set_metadata": {"metadata": {"rack": name}}}
        )
        for host in hosts[start : start + size]:
            admin.call("compute", "POST", path, {"add_host": {"host": host}})


def _add_gpu(admin: Client, host: str) -> None:
    """Add the flavor gpu, which only this host can run."""
    admin.call("placement", "PUT", f"/traits/{_GPU}")
    path = f"/resource_providers/{admin.provider(host)}/traits"
    body = admin.call("placement", "GET", path)
    admin.call("placement", "PUT", path, body | {"traits": [*body["traits"], _GPU]})
    ram = admin.call("compute", "GET", "/flavors/priority-3")["flavor"]["ram"]
    admin.add_flavor("gpu", 3, 1, ram)
    specs = {"extra_specs": {f"trait:{_GPU}": "required"}}
    admin.call("compute", "POST", "/flavors/gpu/os-extra_specs", specs)
