"""The options that the services have published, for those who compare or use them."""

from collections.abc import Iterable, Mapping

from oslo_config import cfg

from nova_uniserver.cloud.marks import published_settings
from nova_uniserver.cloud.marks.aggregate import Marks
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.cloud.marks.published_settings import RECOVERY, Publication
from nova_uniserver.conf import shared
from nova_uniserver.status.hosts import HostOverview

#: By service, the summary of each option that it should have in common with others.
Summaries = dict[str, Mapping[str, str]]


def adopt(options: cfg.ConfigOpts, marks: Marks, *, keep_own: bool = False) -> None:
    """Override a command's options with the services'.

    The recovery service's values come before a scheduler's. Those of a service that
    has stopped, and with keep_own all, only replace defaults.
    """
    now, records = marks.read_at, published_settings.read(marks.settings)
    strong: dict[str, object] = {}
    weak: dict[str, object] = {}
    for each in sorted(records, key=lambda r: (r.current(now), r.role == RECOVERY)):
        (strong if each.current(now) and not keep_own else weak).update(each.values)
    shared.adopt(options, weak, keep_own=True)
    shared.adopt(options, strong, keep_own=False)


def running(marks: Marks, role: str | None = None) -> list[Publication]:
    """Return the records of the services that run, or of those with this role."""
    now, records = marks.read_at, published_settings.read(marks.settings)
    return [r for r in records if r.current(now) and role in (None, r.role)]


def of_fleet(marks: Marks, hosts: Mapping[str, HostOverview]) -> Summaries:
    """Return the options of the services that run, and of the hosts that are alive."""
    alive = {name: host.summary for name, host in hosts.items() if host.alive}
    return of_services(running(marks)) | of_hosts(alive)


def of_services(records: Iterable[Publication]) -> Summaries:
    return {each.label: shared.summary(each.values) for each in records}


def of_hosts(summaries: Mapping[str, HostSummary | None]) -> Summaries:
    """Return the hosts' priority options. An older release publishes none."""
    return {
        f"host {host}": {k: v for k, v in each.settings.items() if k in shared.PRIORITY}
        for host, each in sorted(summaries.items())
        if each and each.settings
    }
