"""Dates the list of guests in each of Nova's periodic reports.

Nova saves a node's record only if it has changed, so a new date costs a call to the
conductor. A list that is the same therefore keeps its date, unless somebody waits for
proof that it is current. A reader only tells dates apart, and never orders them.
"""

from collections.abc import Iterable

from nova_uniserver import clock
from nova_uniserver.cloud.marks.host_summary import LISTS_TO_AWAIT, GuestList


class GuestLister:
    def __init__(self, *, can_be_asked: bool) -> None:
        self._can_be_asked = can_be_asked
        self._last: GuestList | None = None
        self._owed = 0

    def request(self) -> None:
        """Give each of the next lists a new date."""
        self._owed = LISTS_TO_AWAIT

    def dated(self, found: Iterable[str]) -> GuestList:
        """Return the list to publish for the guests that have just been found."""
        servers, last = tuple(sorted(found)), self._last
        if last and last.servers == servers and self._can_be_asked and not self._owed:
            return last
        self._owed = max(0, self._owed - 1)
        self._last = GuestList(clock.now(), servers)
        return self._last
