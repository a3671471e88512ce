"""All that a host takes from nova.conf, read and checked once at its start."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oslo_config import cfg
from oslo_utils import strutils

from nova_uniserver import conf
from nova_uniserver.compute.guests import store
from nova_uniserver.compute.health import state_file
from nova_uniserver.compute.health.pages import PageRetirer
from nova_uniserver.compute.health.soft_offline import SoftOffline
from nova_uniserver.compute.margins.controller import MarginController
from nova_uniserver.policy.health.guests import GuestSettings
from nova_uniserver.policy.health.model import HealthSettings
from nova_uniserver.policy.priority import PrioritySettings, Rank, rank
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.gauges import GaugeStore
from nova_uniserver.sources import reader
from nova_uniserver.sources.base import Source
from nova_uniserver.sources.injector import InjectorSource

# The loops retry at the poll interval, but within these seconds.
_MIN_RETRY, _MAX_RETRY = 0.25, 10.0


@dataclasses.dataclass(frozen=True)
class HostSettings:
    executor: Executor
    poll_interval: float
    #: Seconds after which a loop repeats work that has failed or must wait.
    retry_interval: float
    state_file: Path
    margin_controller: MarginController
    margins_file: Path
    page_retirer: PageRetirer
    gauges: GaugeStore
    disks: store.DiskStore
    #: Nova's option, which starts guests after a mere restart of the service too.
    resume_guests: bool
    guests: GuestSettings
    predictor: str
    health: HealthSettings
    #: Empty unless it is on.
    injector: Sequence[Source]
    linux_sources: Sequence[Source]
    source_timeout: float
    priorities: PrioritySettings
    #: The most seconds that a victim's image may ask for, to shut down.
    victim_shutdown: int
    report_interval: int
    verifies_images: bool
    migratable_aliases: tuple[str, ...]
    #: The options that the host publishes, so that others can compare them.
    published: Mapping[str, str]
    shutdown_command: Sequence[str]

    def rank(self, instance: Any) -> Rank:
        """Return a server's priority and exemption."""
        flavor, project = instance.flavor, instance.project_id
        return rank(flavor.name, flavor.extra_specs, project, self.priorities)


def read(options: cfg.ConfigOpts, host: str) -> HostSettings:
    """Return the host's settings, or raise BadInput."""
    conf.checked(options)
    margin_controller = MarginController(
        host,
        conf.margins.settings(options),
        conf.margins.commands(options),
        options.uniserver.dry_run,
    )
    retry_interval = min(max(options.uniserver.poll_interval, _MIN_RETRY), _MAX_RETRY)
    injector = conf.injector.settings(options)
    sources = conf.sources.settings(options)
    executor = Executor(f"Host {host}", options.uniserver.dry_run, host=host)
    pages = options[conf.pages.GROUP]
    return HostSettings(
        executor=executor,
        poll_interval=options.uniserver.poll_interval,
        retry_interval=retry_interval,
        state_file=state_file.location(options.state_path, host),
        margin_controller=margin_controller,
        margins_file=Path(options.uniserver_margins.progress_file),
        page_retirer=PageRetirer(
            executor, SoftOffline(sources), pages.max_pages, pages.stand_back
        ),
        gauges=GaugeStore(),
        disks=store.DiskStore(options, host, retry_interval),
        resume_guests=options.resume_guests_state_on_host_boot,
        guests=conf.guests.settings(options),
        predictor=options.uniserver.predictor,
        health=conf.health.settings(options),
        injector=[InjectorSource(injector, lambda: margin_controller.mode)]
        if injector
        else [],
        linux_sources=reader.linux_sources(sources),
        source_timeout=sources.timeout,
        priorities=conf.priority.settings(options),
        victim_shutdown=max(
            options.shutdown_timeout, int(conf.preemption.settings(options).timeout / 2)
        ),
        report_interval=options.report_interval,
        verifies_images=conf.auth.verifies_images(options),
        migratable_aliases=_migratable_aliases(options),
        published=conf.shared.of_host(options),
        shutdown_command=conf.power.shutdown_command(options),
    )


def _migratable_aliases(options: cfg.ConfigOpts) -> tuple[str, ...]:
    """Return the [pci] aliases whose devices can all be live-migrated."""
    migratable: dict[str, bool] = {}
    for alias in map(json.loads, options.pci.alias):
        name, can = alias["name"].strip(), alias.get("live_migratable")
        migratable[name] = migratable.get(name, True) and strutils.bool_from_string(can)
    return tuple(name for name, can in migratable.items() if can)
