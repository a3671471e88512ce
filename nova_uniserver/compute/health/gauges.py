"""The gauges for what a host remembers of its faults."""

from collections.abc import Iterator

from nova_uniserver.compute.health.pages import PageRetirer
from nova_uniserver.policy.health.model import Health
from nova_uniserver.reporting.gauges import Gauge


def of_host(host: str, health: Health, retirer: PageRetirer) -> Iterator[Gauge]:
    pages = retirer.status(health.faults.pages)
    yield Gauge(
        "host_pages",
        "Faulty pages of memory that are retired, refused or waiting.",
        ["host", "status"],
        {(host, status): len(found) for status, found in pages.items()},
    )
    yield Gauge(
        "host_suspect_part",
        "1 for each part that has had an uncorrected error.",
        ["host", "component", "part"],
        {(host, each.component.value, each.part): 1 for each in health.suspect_parts},
    )
