"""Whether a host sees the disks that another host keeps in its store.

An RBD store is named ``rbd:POOL@FSID``. A host of an earlier release leaves out the
fsid of its cluster. All other names are compared as they are.
"""

import enum
import re
from collections.abc import Iterable

_RBD = "rbd:"
_WITH_FSID = re.compile(
    rf"({_RBD}.*)@([0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}})", re.IGNORECASE
)


class Match(enum.IntEnum):
    """How surely two hosts have the same store. The lowest is the best."""

    PROVEN = 0
    #: Nothing speaks against it.
    ASSUMED = 1
    NONE = 2


def match(source: str, destination: str, published: Iterable[str]) -> Match:
    """Return how well two stores match, given the stores of all hosts.

    Those are read only if one of the two is an RBD pool without an fsid.
    """
    (pool, fsid), (other_pool, other_fsid) = _split(source), _split(destination)
    if not source or pool != other_pool:
        return Match.NONE
    if not is_rbd(pool) or (fsid and other_fsid):
        return Match.PROVEN if fsid == other_fsid else Match.NONE
    known = map(_split, (source, destination, *published))
    clusters = {cluster for name, cluster in known if name == pool and cluster}
    return Match.ASSUMED if len(clusters) <= 1 else Match.NONE


def is_rbd(store: str) -> bool:
    return store.startswith(_RBD)


def _split(store: str) -> tuple[str, str | None]:
    found = _WITH_FSID.fullmatch(store)
    return (found[1], found[2].lower()) if found else (store, None)
