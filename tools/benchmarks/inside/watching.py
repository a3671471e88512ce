"""Times the recovery service's watch, on the real compute API."""

import time
from typing import Any

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud.compute import MICROVERSION
from nova_uniserver.recovery.service import Recovery
from tools.benchmarks import figures
from tools.benchmarks.inside.crowd import Crowd
from tools.labcloud.plan import LabError

HOSTS, ROUNDS = 10_000, 15


def watch() -> dict[str, Any]:
    crowd = Crowd(servers=False)
    crowd.grow_to(HOSTS)
    conf.checked(cfg.CONF).set_override("coordination_url", None, "uniserver_recovery")
    service, session = Recovery(cfg.CONF), conf.auth.access(cfg.CONF).session
    service.leadership.campaign()
    lists, passes = [], []
    for _ in range(ROUNDS + 1):
        crowd.beat()
        began = time.perf_counter()
        session.get(
            "/os-services",
            endpoint_filter={"service_type": "compute", "interface": "internal"},
            headers={"OpenStack-API-Version": f"compute {MICROVERSION}"},
        )
        listed = time.perf_counter()
        service.watch()
        lists.append(listed - began)
        passes.append(time.perf_counter() - listed)
        print(f"{lists[-1]:.3f} {passes[-1]:.3f}", flush=True)
    sight = service.lookout.sight
    if not sight or sum(map(service.lookout.beating, sight.hosts)) != HOSTS:
        raise LabError("the watch has not seen every heartbeat")
    return {
        "hosts": HOSTS,
        "pass_s": figures.spread(passes[1:]),
        "nova_list_s": figures.spread(lists[1:]),
    }
