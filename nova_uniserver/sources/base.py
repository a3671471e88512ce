"""What a source of errors is."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from nova_uniserver.policy.errors import ErrorCount

#: Where a source had got to. Plain JSON, because the state file keeps it.
Cursor = Mapping[str, Any]


class SourceError(Exception):
    """A source cannot give a true count. The message says why, in one line."""


@dataclasses.dataclass(frozen=True)
class Reading:
    errors: Sequence[ErrorCount]
    #: Equal to the previous cursor while nothing happens, which spares the disk.
    cursor: Cursor
    #: Why parts of the source could not be read, one line each.
    faults: Sequence[str] = ()


class Source(Protocol):
    #: The key of its cursor in the state file, and its name in messages.
    name: str
    #: False if its counts start again at boot, which makes its cursor worthless.
    survives_reboot: bool

    def totals(self) -> Sequence[ErrorCount]:
        """All that the source holds now. Rows do not overlap."""

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        """The errors since the cursor. Without one, take a baseline."""
