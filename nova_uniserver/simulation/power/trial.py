"""Runs one week against one way to save power, and meters it."""

import collections
import dataclasses
import math
from collections.abc import Sequence

from nova_uniserver.policy.health import margins
from nova_uniserver.policy.health.margins import MarginHistory, Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.power import energy, governor
from nova_uniserver.policy.power.parking import Shortage
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.scheduling.placement import HostStatus, Purpose
from nova_uniserver.simulation.experiment.draws import CORES, SIZES, BootRequest, Course
from nova_uniserver.simulation.experiment.model import SimulatedHost, SimulatedServer
from nova_uniserver.simulation.experiment.policies import Policy
from nova_uniserver.simulation.experiment.settings import Settings
from nova_uniserver.simulation.experiment.trial import Trial, TrialOutcome
from nova_uniserver.simulation.power.parking import CAPACITY, SimulatedParking
from nova_uniserver.simulation.power.week import Fault, Week


@dataclasses.dataclass(frozen=True)
class PowerPolicy(Policy):
    governs: bool = False
    parks: bool = False


@dataclasses.dataclass(frozen=True)
class Figures:
    energy_kwh: float
    high_requests: int
    high_refused: int = 0
    high_killed: int = 0
    low_refused: int = 0
    low_killed: int = 0
    evictions: int = 0
    migrations: int = 0
    power_cycles: int = 0

    def as_outcome(self, week: Week) -> TrialOutcome:
        return TrialOutcome(dataclasses.asdict(self), (), len(week.requests))


def ideal(week: Week, settings: Settings) -> TrialOutcome:
    """Return the least energy that can serve all of the week's requests.

    At each moment the load fills as few hosts as hold its cores, all at extended
    margins. Nothing fails, and neither a boot nor a migration costs anything.
    """
    model, changes = settings.power, [(week.duration, 0)]
    for each in week.requests:
        end, size = min(each.time + each.lifetime, week.duration), SIZES[each.priority]
        changes += [(each.time, size), (end, -size)]
    kwh, before, cores, hosts = 0.0, 0.0, 0, len(week.margins)
    for time, change in sorted(changes):
        on = min(math.ceil(cores / CORES), hosts)
        each_on = model.watts(cores / CORES / max(on, 1), Margins.EXTENDED)
        each_off = min(model.parked_watts, model.idle_watts)
        kwh += energy.kwh(on * each_on + (hosts - on) * each_off, time - before)
        before, cores = time, cores + change
    high = sum(each.priority >= settings.high_threshold for each in week.requests)
    return Figures(kwh, high).as_outcome(week)


class PowerTrial(Trial):
    def __init__(self, week: Week, policy: PowerPolicy, settings: Settings) -> None:
        settings = dataclasses.replace(settings, retreat=False)
        super().__init__(week, policy, settings, switch_cures=False)
        self._week, self._settings = week, settings
        self._governs, self._parks = policy.governs, policy.parks
        self._parking = SimulatedParking(self.cloud, week.seed, self._start)
        self.cloud.on_shelve = self._shelved
        self._forecast = governor.Forecast()
        self._boots = collections.Counter[SimulatedHost]()
        self._histories = dict.fromkeys(self.cloud.hosts, MarginHistory())
        #: What each host draws, and since when.
        self._meters = dict.fromkeys(self.cloud.hosts, (settings.power.idle_watts, 0.0))
        self._kwh = 0.0

    def run(self, courses: Sequence[Course]) -> TrialOutcome:
        cloud = self.cloud
        for fault in self._week.faults:
            cloud.later(fault.time, self._fail, fault)
        cloud.later(self._settings.assumed.decision_interval, self._decide)
        super().run(courses)
        for host in cloud.hosts:
            self._meter(host)
        high = [each for each in self.servers if each.rank.high]
        low = [each for each in self.servers if not each.rank.high]
        return Figures(
            self._kwh,
            len(high),
            high_refused=sum(each.rejected for each in high),
            high_killed=sum(each.kills for each in high),
            low_refused=sum(each.rejected for each in low),
            low_killed=sum(each.kills for each in low),
            evictions=sum(len(each.evictions) for each in self.servers),
            migrations=cloud.migrations,
            power_cycles=self._parking.cycles,
        ).as_outcome(self._week)

    def _decide(self) -> None:
        if self._governs:
            self._govern()
        if self._parks:
            self._parking.decide()
        self.cloud.later(self._settings.assumed.decision_interval, self._decide)

    def _govern(self) -> None:
        cloud, settings, now = self.cloud, self._settings, self.cloud.env.now
        hosts, used = [], 0
        for host in cloud.hosts:
            if host.up:
                servers = (*host.servers.values(), *host.incoming.values())
                high = sum(each.size for each in servers if each.rank.high)
                used += high
                hosts.append(self._as_governed(host, protected=bool(high)))
        self._forecast = governor.forecast(
            self._forecast, now, {"VCPU": used}, settings.governor
        )
        snapshot = governor.Snapshot(
            now, hosts, self._forecast, settings.placement, cloud.scheduler.in_trouble
        )
        for switch in governor.decide(snapshot, settings.governor).switches:
            self._switch(switch.host, switch.margins)

    def _as_governed(self, host: SimulatedHost, *, protected: bool) -> governor.Host:
        return governor.Host(
            str(host.number),
            HostStatus(host.state, host.margins),
            CAPACITY,
            {"VCPU": host.free},
            protected=protected,
            saving=CORES - host.free,
            nominal_until=self._histories[host].waits_until,
            usable=not host.closed,
        )

    def _switch(self, name: str, wanted: Margins) -> None:
        host = self.cloud.hosts[int(name)]
        host.margins = wanted
        self.cloud.changed(host)

    def _boot(self, request: BootRequest) -> None:
        cloud, rule = self.cloud, self._settings.placement
        rank, size = cloud.scheduler.ranks[request.priority], SIZES[request.priority]
        switches = self._governs and governor.may_switch_back(rank, rule)
        if switches and not cloud.scheduler.find(rank.priority, Purpose.BOOT):
            openings = [
                governor.Opening(
                    str(each.number),
                    HostStatus(each.state, each.margins),
                    each.free // size,
                    free=each.free / CORES,
                )
                for each in cloud.hosts
                if each.up and not each.closed
            ]
            for name in governor.switch_back(openings, rank, rule) or ():
                self._switch(name, Margins.NOMINAL)
        super()._boot(request)
        if self.servers[-1].rejected:
            refusal = Shortage({"VCPU": size}, rank, at=cloud.env.now)
            self._parking.refused.append(refusal)

    def _shelved(self, server: SimulatedServer) -> None:
        self._recovery.shelved(server)
        if server not in self._parking.shelved and self._parks:
            self._parking.shelved.append(server)

    def _fail(self, fault: Fault) -> None:
        host = self.cloud.hosts[fault.host]
        if host.up and host.margins in fault.margins:
            self._boots[host] += 1
            self._die(host)
            self.cloud.later(self._settings.assumed.repair_time, self._repaired, host)

    def _repaired(self, host: SimulatedHost) -> None:
        host.margins = Margins.NOMINAL
        self._enter(host, State.UNRELIABLE)
        self._start(host)

    def _start(self, host: SimulatedHost) -> None:
        """Boot the host at nominal margins. Any probation begins anew."""
        host.up, host.margins = True, Margins.NOMINAL
        self._boots[host] += 1
        if host.state is not State.RELIABLE:
            probation = self._settings.health.probation
            self.cloud.later(probation, self._end_probation, host, self._boots[host])

    def _end_probation(self, host: SimulatedHost, boots: int) -> None:
        if host.up and self._boots[host] == boots:
            self._enter(host, State.RELIABLE)

    def _changed(self, host: SimulatedHost) -> None:
        super()._changed(host)
        self._parking.stale.add(host)
        self._meter(host)
        if self._governs:
            now, rules = self.cloud.env.now, self._settings.margins
            past = margins.after_state(self._histories[host], host.state, now, rules)
            self._histories[host] = margins.after_reading(
                past, host.margins, now, rules
            )

    def _meter(self, host: SimulatedHost) -> None:
        model, now = self._settings.power, self.cloud.env.now
        watts, since = self._meters[host]
        self._kwh += energy.kwh(watts, now - since)
        if host.up:
            watts = model.watts(1 - host.free / CORES, host.margins)
        elif self._parking.marks[host].stage in (
            ParkingStage.WAKING,
            ParkingStage.SHUTTING_DOWN,
        ):
            watts = model.peak_watts
        else:
            watts = model.parked_watts
        self._meters[host] = watts, now
