"""The pauses of the fleet and of single hosts, as the commands show them."""

from typing import NamedTuple

from nova_uniserver.cloud.marks.aggregate import Marks


class Pause(NamedTuple):
    #: Empty for the whole fleet.
    host: str
    until: float
    reason: str
    author: str


def in_force(marks: Marks) -> list[Pause]:
    """Return the pauses that have not ended, the fleet's first."""
    return [
        Pause(host, each.until, each.reason, each.author)
        for host, each in sorted(marks.pauses.items())
        if marks.latest_end(each)
    ]
