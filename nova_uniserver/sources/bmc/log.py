"""What the two ways to reach a BMC's event log have in common."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nova_uniserver.sources.base import NothingToRead, SourceError
from nova_uniserver.sources.bmc.entries import Entry

MAX_ENTRIES = 8192
#: Seconds for one call of status() or of entries().
STATUS_TIMEOUT, LIST_TIMEOUT = 30.0, 300.0


class Refused(NothingToRead):
    """sudo or the BMC refuses. Both log that, and a BMC locks the account at last."""


class TooLong(SourceError):
    def __init__(self) -> None:
        super().__init__(f"the log has over {MAX_ENTRIES} entries; save and clear it")


class Status(NamedTuple):
    #: Changes whenever the entries do.
    stamp: object
    size: int
    #: It has no room left. Unless it overwrites old entries, new ones are lost.
    full: bool


class EventLog(Protocol):
    #: Differs between logs whose entries cannot be compared.
    identity: str

    def status(self) -> Status:
        """Return the log's status, which is cheap. Raises SourceError."""

    def entries(self, status: Status) -> Sequence[Entry]:
        """Return all entries, oldest first, or raise SourceError."""
