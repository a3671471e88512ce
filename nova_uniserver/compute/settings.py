"""All that a host takes from nova.conf, read and checked once at its start."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.compute.guests import store
from nova_uniserver.compute.health import state_file
from nova_uniserver.compute.margins.controller import MarginController
from nova_uniserver.conf.auth import Access
from nova_uniserver.policy.health.judgement import HealthSettings
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.recovery.drain import DrainSettings
from nova_uniserver.policy.scheduling.placement import PlacementSettings
from nova_uniserver.sources import reader
from nova_uniserver.sources.base import Source
from nova_uniserver.sources.injector import InjectorSource


@dataclasses.dataclass(frozen=True)
class HostSettings:
    dry_run: bool
    poll_interval: float
    state_file: Path
    margin_controller: MarginController
    disks: store.DiskStore
    #: Nova's option, which starts guests after a mere restart of the service too.
    resume_guests: bool
    predictor: str
    health: HealthSettings
    #: Empty unless it is on.
    injector: Sequence[Source]
    linux_sources: Sequence[Source]
    source_timeout: float
    priorities: PrioritySettings
    drain: DrainSettings
    placement: PlacementSettings
    fleet_cache_time: float
    #: The most seconds that a victim's image may ask for, to shut down.
    victim_shutdown: int
    report_interval: int
    access: Access
    verifies_images: bool
    #: The options that the host publishes, so that others can compare them.
    published: Mapping[str, str]

    @property
    def store(self) -> str:
        """The name that the host publishes now. It is empty if the disks are local."""
        return self.disks.name


def read(options: cfg.ConfigOpts, host: str) -> HostSettings:
    conf.checked(options)
    margin_controller = MarginController(
        host,
        conf.margins.settings(options),
        conf.margins.commands(options),
        options.uniserver.dry_run,
    )
    injector = conf.injector.settings(options)
    sources = conf.sources.settings(options)
    return HostSettings(
        dry_run=options.uniserver.dry_run,
        poll_interval=options.uniserver.poll_interval,
        state_file=state_file.location(options.state_path, host),
        margin_controller=margin_controller,
        disks=store.DiskStore(options, host),
        resume_guests=options.resume_guests_state_on_host_boot,
        predictor=options.uniserver.predictor,
        health=conf.health.settings(options),
        injector=[InjectorSource(injector, lambda: margin_controller.mode)]
        if injector
        else [],
        linux_sources=reader.linux_sources(sources),
        source_timeout=sources.timeout,
        priorities=conf.priority.settings(options),
        drain=conf.drain.settings(options),
        placement=conf.placement.settings(options),
        fleet_cache_time=options.uniserver.fleet_cache_time,
        victim_shutdown=max(
            options.shutdown_timeout, int(conf.preemption.settings(options).timeout / 2)
        ),
        report_interval=options.report_interval,
        access=conf.auth.access(options),
        verifies_images=conf.auth.verifies_images(options),
        published=conf.shared.of_host(options),
    )
