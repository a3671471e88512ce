"""The interface of a source of errors."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from nova_uniserver.policy.errors import (
    Component,
    Condition,
    ErrorCount,
    Place,
    Severity,
)

#: The most places that one poll keeps for each severity.
MAX_PLACES = 256

#: Where a source had got to. Plain JSON, because the state file keeps it.
Cursor = Mapping[str, Any]


class SourceError(Exception):
    """A source cannot give a true count. The message says why, in one line."""


class NothingToRead(SourceError):
    """This machine lacks what the source reads, as opposed to holding bad data."""


class Incomplete(SourceError):
    """Some of a source's devices cannot be read. The others have given their totals."""

    def __init__(self, totals: Sequence[ErrorCount], causes: Sequence[str]) -> None:
        super().__init__("; ".join(causes))
        self.totals, self.causes = totals, causes


@dataclasses.dataclass(frozen=True)
class Reading:
    errors: Sequence[ErrorCount]
    #: Equal to the previous cursor while nothing happens, which spares the disk.
    cursor: Cursor
    #: Why parts of the source could not be read, one line each.
    faults: Sequence[str] = ()
    #: All that hold now, as far as the source knows. One that is left out has ended.
    conditions: Sequence[Condition] = ()
    #: The components whose errors it would see. One that does not say watches all.
    watches: Collection[Component] = frozenset(Component)
    #: Why its counters for a component cannot move, and what to do about it.
    unwatched: Mapping[Component, str] = dataclasses.field(default_factory=dict)
    #: When the oldest of the errors happened, from a source that `may_be_late`.
    earliest: float = math.inf
    #: The parts that a new part has just taken the place of. That is a repair.
    replaced: Collection[str] = ()
    #: What it has newly logged that can end a host, as clauses, oldest first.
    crash_causes: Sequence[str] = ()
    #: The serial number of the part in each slot, under each of the slot's names.
    serials: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Source(Protocol):
    """A place where a host reads errors. It may also have these attributes.

    timeout: seconds for one read, in place of the configured ones.
    components: the components that it is meant to watch.
    overlaps: an error that another such source reports at about that time counts once.
    knows_places: it overlaps, and tells the addresses of memory errors. While it works,
        another source's corrected memory error without an address waits for it.
    may_be_late: it can report an error at any later time, and dates it.
    explains_crashes: after a crash, the host waits for its answer. By default true if
        it survives a reboot and has a component other than the disks.
    reads_files: under eventlet it runs in a real thread, so it must neither start a
        program nor open a socket.
    optional: until it has worked once, NothingToRead is no fault.
    history(): returns the DatedErrors that it still holds, or raises SourceError.
    """

    #: The key of its cursor in the state file, and its name in messages.
    name: str
    #: False if its counts start again at boot, which makes its cursor worthless.
    survives_reboot: bool

    def totals(self) -> Sequence[ErrorCount]:
        """Return all errors that the source holds now. Rows do not overlap.

        Raises SourceError, or Incomplete, rather than leave anything out.
        """

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        """Return the errors since the cursor. Without one, take a baseline.

        Raises SourceError if the source does not work. The same cursor is then
        given again, so no error is lost.
        """


def encode_conditions(conditions: Iterable[Condition]) -> list[dict[str, Any]]:
    """Return the conditions as plain JSON, for a cursor."""
    return [
        dataclasses.asdict(each) | {"component": each.component.value}
        for each in conditions
    ]


def decode_conditions(rows: Iterable[Mapping[str, Any]]) -> tuple[Condition, ...]:
    """Return the conditions that encode_conditions has written."""
    return tuple(
        Condition(
            Component(row["component"]),
            str(row["code"]),
            str(row["part"]),
            bool(row["failing"]),
            str(row["detail"]),
        )
        for row in rows
    )


def add_up(errors: Iterable[ErrorCount]) -> tuple[ErrorCount, ...]:
    """Return one row for each component, severity, part and place, in their order.

    Beyond MAX_PLACES rows of one severity, errors lose their place but still count.
    """
    sums = collections.Counter[tuple[Component, Severity, str, Place | None]]()
    placed = collections.Counter[Severity]()
    for error in errors:
        head, place = (error.component, error.severity, error.part), error.place
        if place and (*head, place) not in sums:
            placed[error.severity] += 1
            place = place if placed[error.severity] <= MAX_PLACES else None
        sums[*head, place] += error.count
    return tuple(ErrorCount(c, s, n, part, at) for (c, s, part, at), n in sums.items())
