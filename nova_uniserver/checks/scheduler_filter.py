"""Does the scheduler apply our filter, and can it load the one that it is told to?"""

from collections.abc import Iterator

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver.checks import launchers
from nova_uniserver.checks.node import SCHEDULER, Node, failure, verdict

_NAME = "UniServerFilter"
_PATH = f"nova_uniserver.scheduler.filter.{_NAME}"
_NOVAS = "nova.scheduler.filters.all_filters"


def check(node: Node) -> Result | None:
    if SCHEDULER not in node.roles:
        return None
    return verdict(_findings(node), "Our scheduler adds the filter and the weigher")


def _findings(node: Node) -> Iterator[Result]:
    group = node.options.filter_scheduler
    named = _NAME in group.enabled_filters
    if named and _PATH not in group.available_filters:
        yield failure(
            f"enabled_filters names {_NAME}, which available_filters does not offer",
            f"Set available_filters twice, to {_NOVAS} and to {_PATH}",
        )
    elif group.available_filters == [_PATH]:
        yield failure(
            "available_filters offers none of Nova's own filters",
            f"Set it a second time, to {_NOVAS}",
        )
    if not named and "nova-scheduler" in launchers.running():
        yield failure(
            f"The scheduler places without {_NAME}, so also on failing hosts",
            "Start nova-uniserver-scheduler, which adds it",
        )
