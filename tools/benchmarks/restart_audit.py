"""Finds the restarts that nothing called for, and the failed guests that had none.

It knows when each guest printed, and what the benchmark did. It imports none of the
product.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

#: Seconds by which output may be seen after it was printed.
LAG = 2.0


class Boot(NamedTuple):
    """When the output of one boot of a guest was first and last seen."""

    first: float
    last: float


class Cause(NamedTuple):
    """A time in which a server's guest was ended, or its owner started it."""

    server: str
    began: float
    ended: float
    #: The guest alone has crashed or hung, so its host must restart it.
    needs_restart: bool = False


#: By server, in the order of their times.
Boots = Mapping[str, Sequence[Boot]]


def needless_restarts(
    boots: Boots, causes: Collection[Cause]
) -> list[tuple[str, Boot]]:
    """Return each boot without a cause between the end of the last boot and its start.

    A cause explains one boot.
    """
    unused, found = sorted(causes, key=lambda each: each.began), []
    for server, own in boots.items():
        for old, new in itertools.pairwise(own):
            ended = min(old.last, new.first) - LAG
            fitting = (
                each
                for each in unused
                if each.server == server
                and each.began <= new.first
                and ended <= each.ended
            )
            if cause := next(fitting, None):
                unused.remove(cause)
            else:
                found.append((server, new))
    return found


def missed_restarts(
    boots: Boots, causes: Collection[Cause], patience: float
) -> list[Cause]:
    """Return the crashes and hangs after which the guest did not boot in time."""
    return [
        cause
        for cause in causes
        if cause.needs_restart
        and not any(
            cause.began < each.first <= cause.ended + patience
            for each in boots[cause.server]
        )
    ]
