"""Times the recovery service's watch, on the real compute API and databases."""

import time
from typing import Any

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.recovery.service import RecoveryService
from tools.benchmarks import figures
from tools.benchmarks.inside.crowd import Crowd
from tools.labcloud import configs
from tools.labcloud.plan import LabError

HOSTS, ROUNDS = 10_000, 5


def watch() -> dict[str, Any]:
    crowd = Crowd(servers=False)
    crowd.grow_to(HOSTS)
    conf.checked(cfg.CONF).set_override("coordination_url", None, "uniserver_recovery")
    # The API's list of so many hosts can outlast the default.
    cfg.CONF.set_override("timeout", 300, conf.auth.GROUP)
    through_api = RecoveryService(cfg.CONF)
    urls = [configs.database(cell) for cell in ("cell0", "cell1")]
    cfg.CONF.set_override("heartbeat_database", urls, "uniserver_fencing")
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
        "hosts": HOSTS,
        "pass_s": figures.spread(times[direct][1:]),
        "pass_through_api_s": figures.spread(times[through_api][1:]),
    }
