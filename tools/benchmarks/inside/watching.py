"""Times the recovery service in a large fleet, on the real APIs and databases."""

import time
from typing import Any

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.recovery.service import RecoveryService
from tools.benchmarks import figures
from tools.benchmarks.inside.crowd import Crowd
from tools.benchmarks.inside.fencing import Fences
from tools.labcloud import configs
from tools.labcloud.plan import LabError

FEW_HOSTS, HOSTS = 1000, 10_000
FENCES, ROUNDS = 7, 5


def watch() -> dict[str, Any]:
    conf.checked(cfg.CONF).set_override("coordination_url", None, "uniserver_recovery")
    # The API's list of so many hosts can outlast the default.
    cfg.CONF.set_override("timeout", 300, conf.auth.GROUP)
    through_api = RecoveryService(cfg.CONF)
    urls = [configs.database(cell) for cell in ("cell0", "cell1")]
    cfg.CONF.set_override("heartbeat_database", urls, "uniserver_fencing")
    crowd = Crowd()
    growth = _growth(crowd)
    return {"hosts": HOSTS, **_passes(crowd, through_api), **growth}


def _growth(crowd: Crowd) -> dict[str, Any]:
    fences, times = Fences(crowd), []
    for hosts in (FEW_HOSTS, HOSTS):
        crowd.grow_to(hosts)
        crowd.fill_racks()
        times.append(fences.times(FENCES))
    few, many = times
    return {
        "first_request_among_1000_s": figures.spread(few),
        "first_request_among_10000_s": figures.spread(many),
        "growth": figures.ratio(many, few),
    }


def _passes(crowd: Crowd, through_api: RecoveryService) -> dict[str, Any]:
    direct = RecoveryService(cfg.CONF)
    times: dict[RecoveryService, list[float]] = {through_api: [], direct: []}
    for _ in range(ROUNDS + 1):
        crowd.beat()
        for service, passes in times.items():
            began = time.perf_counter()
            service.watch()
            passes.append(time.perf_counter() - began)
        print(*(f"{each[-1]:.3f}" for each in times.values()), flush=True)
    for service in times:
        snapshot = service.heartbeat_monitor.snapshot
        if (
            not snapshot
            or sum(p.changes > 0 for p in snapshot.pulses.values()) != HOSTS
        ):
            raise LabError("the watch has not seen every heartbeat")
    return {
        "pass_s": figures.spread(times[direct][1:]),
        "pass_through_api_s": figures.spread(times[through_api][1:]),
    }
