"""Short outages of a host's network, of which none may get the host fenced."""

import random
import re
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

from tools.benchmarks import moments, recovery
from tools.benchmarks.moments import NOVA_BEAT
from tools.labcloud import configs, lab, population
from tools.labcloud.client import Client
from tools.labcloud.control import RECOVERY, Control, in_parallel
from tools.labcloud.host import Host
from tools.labcloud.plan import LabError, Plan
from tools.labcloud.waiting import until

SECONDS = 15
# The default max_silent lets three hosts be late at once, and max_silent_share half.
AT_ONCE, HOSTS = 3, 7
# What the recovery service logs when a guard holds back the fences of the whole fleet.
_GUARD = r"ALERT fencing_stopped: |\[(?:settle_time|fleet_unstable|probe_cut_off)\]"


class _Outage(NamedTuple):
    #: Seconds between the heartbeats before and after it.
    gap: float
    power_read: bool


def run(seed: int, outages: int) -> dict[str, Any]:
    """Outages of 15 s at random moments, of which none may fence a host."""
    if outages < 1:
        raise LabError("--outages: must be at least 1")
    plan, shares = (
        Plan.new(HOSTS, fake=True),
        moments.draw(random.Random(seed), outages),
    )
    with lab.running(plan, recovery.DEFAULTS):
        trial = _Trial(plan)
        with futures.ThreadPoolExecutor(AT_ONCE) as pool:
            lanes = [
                pool.submit(trial.repeat, trial.hosts[n:-1:AT_ONCE], shares[n::AT_ONCE])
                for n in range(AT_ONCE)
            ]
        done = [outage for lane in lanes for outage in lane.result()]
        log = trial.log()
        # Meanwhile any other fence that has begun lands too.
        lasting = trial.cut_until_fenced(trial.hosts[-1])
        fences = (trial.fences(host) for host in trial.hosts[:-1])
        result = {
            "seed": seed,
            "outages": len(done),
            "fenced": sum(fences),
            "seen_overdue": len(re.findall(r"Host \S+ is overdue", log)),
            "power_read": sum(each.power_read for each in done),
            "seen_silent": log.count("EVENT silent: "),
            "longest_gap_s": max(each.gap for each in done),
            "fleet_guards": len(re.findall(_GUARD, log)),
            "lasting_outage_fenced_s": lasting,
        }
    if result["fleet_guards"] or not result["power_read"]:
        raise LabError(f"a guard applied, or the power was never read: {result}")
    return result


class _Trial:
    def __init__(self, plan: Plan) -> None:
        settled = time.monotonic() + configs.SETTLE_TIME
        self._admin, self._control = Client(plan), Control(plan)
        self.hosts = [Host(plan, name) for name in plan.hosts]
        in_parallel(*(host.start_libvirt for host in self.hosts))
        image = population.image_ids(self._admin)[0]
        for server in [
            self._admin.boot("priority-3", image, host=h) for h in plan.hosts
        ]:
            if (status := self._admin.await_idle(server)["status"]) != "ACTIVE":
                raise LabError(f"server {server} is {status}")
        until(lambda: time.monotonic() > settled, "the recovery service to settle")
        recovery.await_trust(self._admin, plan.hosts)
        self._say, self._starts = lab.progress(), dict.fromkeys(RECOVERY, 0)
        self._starts = {each: len(self._log(each)) for each in RECOVERY}

    def log(self) -> str:
        """Return what the recovery services have logged since the first outage."""
        return "".join(map(self._log, RECOVERY))

    def repeat(self, hosts: Sequence[Host], shares: Sequence[float]) -> list[_Outage]:
        """Cut these hosts in turn, each once the last one's heartbeat is back."""
        return [self._cut(hosts[n % len(hosts)], s) for n, s in enumerate(shares)]

    def cut_until_fenced(self, host: Host) -> float:
        """Return the seconds until the fence, which shows that one was possible."""
        began = time.time()
        host.cut()
        cuts = until(host.bmc.cuts, f"the fence of {host.name}", timeout=120)
        return round(cuts[0] - began, 1)

    def fences(self, host: Host) -> int:
        """Return how often the host was switched off or forced down."""
        logged = re.findall(rf"ALERT fenced: .* host {host.name} ", self.log())
        forced_down = self._admin.service(host.name)["forced_down"]
        return max(len(host.bmc.cuts()), len(logged), int(forced_down))

    def _cut(self, host: Host, share: float) -> _Outage:
        last = moments.await_moment(self._admin, host.name, share * NOVA_BEAT)
        began = time.time()
        host.cut()
        time.sleep(SECONDS)
        before = self._admin.service(host.name)["updated_at"]
        if host.on:
            host.heal()

        def is_over() -> bool:
            time.sleep(0.5)
            return not host.on or before != self._admin.service(host.name)["updated_at"]

        until(is_over, f"a heartbeat of {host.name}", pause=0)
        power_read = any(each > began for each in host.bmc.readings())
        outage = _Outage(round(time.time() - last, 1), power_read)
        self._say(f"{host.name} at {share * NOVA_BEAT:.1f} s: {outage}")
        if not host.on:
            host.boot()
            host.start_libvirt()
            host.start_service()
        return outage

    def _log(self, service: str) -> str:
        return self._control.log(service).read_text()[self._starts[service] :]
