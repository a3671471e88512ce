"""All that a simulation takes from nova.conf."""

import dataclasses
from typing import Self

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.conf.simulation import Assumptions
from nova_uniserver.policy.health.injection import InjectionRule
from nova_uniserver.policy.health.margins import MarginSettings
from nova_uniserver.policy.health.model import HealthSettings
from nova_uniserver.policy.power.energy import PowerModel
from nova_uniserver.policy.power.governor import GovernorSettings
from nova_uniserver.policy.power.parking import ParkingSettings
from nova_uniserver.policy.recovery.drain import DrainSettings
from nova_uniserver.policy.recovery.guards import GuardSettings
from nova_uniserver.policy.recovery.moves import MoveLimits
from nova_uniserver.policy.recovery.restore import RecoverySettings
from nova_uniserver.policy.scheduling.placement import PlacementSettings
from nova_uniserver.policy.scheduling.preemption import PreemptionSettings


@dataclasses.dataclass(frozen=True)
class Settings:
    assumed: Assumptions
    health: HealthSettings
    poll_interval: float
    injection: InjectionRule
    injection_interval: float
    high_threshold: int
    placement: PlacementSettings
    weight_multiplier: float
    preemption: PreemptionSettings
    drain: DrainSettings
    limits: MoveLimits
    recovery: RecoverySettings
    guards: GuardSettings
    quarantine_time: float
    parking: ParkingSettings
    governor: GovernorSettings
    margins: MarginSettings
    power: PowerModel
    #: Whether hosts can switch their margins, and whether they switch back.
    retreat: bool
    return_to_extended: bool

    @classmethod
    def read(cls, options: cfg.ConfigOpts) -> Self:
        return cls(
            assumed=conf.simulation.settings(options),
            health=conf.health.settings(options),
            poll_interval=options.uniserver.poll_interval,
            injection=conf.injector.rule(options),
            injection_interval=options.uniserver_injector.interval,
            high_threshold=options.uniserver.high_priority_threshold,
            placement=conf.placement.settings(options),
            weight_multiplier=options.uniserver.weight_multiplier,
            preemption=conf.preemption.settings(options),
            drain=conf.drain.settings(options),
            limits=conf.recovery.limits(options),
            recovery=conf.recovery.settings(options),
            guards=conf.fencing.settings(options).guards,
            quarantine_time=options.uniserver_fencing.quarantine_time,
            parking=conf.power.settings(options),
            governor=conf.governor.settings(options),
            margins=conf.margins.settings(options),
            power=conf.power.model(options),
            retreat=options.uniserver_margins.driver != "static",
            return_to_extended=options.uniserver_margins.return_to_extended,
        )
