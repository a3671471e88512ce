"""Ties the recovery service's loops together."""

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.recovery.restoring import Restoring
from nova_uniserver.recovery.stale_holds import StaleHolds
from nova_uniserver.recovery.strays import Strays
from nova_uniserver.recovery.victims import Victims
from nova_uniserver.recovery.voice import WHO, Voice
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage

# Seconds that a stopping service waits for each loop to finish its round.
STOP_TIMEOUT = 5.0


class Recovery:
    """It keeps nothing that Nova and placement do not also know."""

    def __init__(self, options: cfg.ConfigOpts) -> None:
        access, settings = conf.auth.access(options), conf.recovery.settings(options)
        placement, compute = PlacementApi(access), ComputeApi(access)
        voice = Voice(options.uniserver.dry_run)
        stale_holds = StaleHolds(placement, compute, voice)
        victims = Victims(
            compute,
            Strays(placement, compute, voice),
            Restoring(placement, compute, voice, settings),
            voice,
            conf.priority.settings(options),
            settings,
        )

        def repair() -> float:
            stale_holds.run()
            return settings.interval

        jobs = [
            ("holds", repair, "repair stale holds"),
            ("victims", victims.run, "look after evicted servers"),
        ]
        self._loops = [
            Loop(f"uniserver-{name}", job, Outage(WHO, words), settings.interval)
            for name, job, words in jobs
        ]

    def start(self) -> None:
        for loop in self._loops:
            loop.start()

    def stop(self) -> None:
        for loop in self._loops:
            loop.stop()
        for loop in self._loops:
            loop.join(STOP_TIMEOUT)
