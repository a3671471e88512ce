"""Gives the pace controller the spare room, and reports its plan."""

import datetime
from collections.abc import Callable, Sequence

from nova_uniserver import clock
from nova_uniserver.policy.recovery import pace
from nova_uniserver.status.roll.observation import Observer

# The seconds for which the spare room for the same hosts is not read again.
_ROOM_LIFETIME = 60.0


class Pacer:
    def __init__(
        self, deadline: float, most: int, seen: Observer, say: Callable[[str], None]
    ) -> None:
        self._deadline, self._seen, self._say = deadline, seen, say
        #: The most hosts at once, whatever the room is.
        self.most = most
        #: What the spare room was last read for, until when that holds, and the result.
        self._room: tuple[object, float, int] = (None, 0.0, 0)
        self._reported: object = None

    def at_once(
        self, out: Sequence[str], ready: Sequence[str], work: pace.Workload
    ) -> int:
        """Return how many hosts may be out, and warn if the roll will be late."""
        now = clock.now()
        needed = pace.choose(work, self._deadline - now, self.most).needed
        # Whether one host alone can be emptied is for the scheduler to say.
        room = 1
        if needed > 1:
            more = self._spare_room(out, ready[: max(needed - len(out), 0)])
            room = max(1, min(needed, len(out) + more))
        chosen = pace.choose(work, self._deadline - now, room)
        news = chosen.late, len(work.durations)
        if news != self._reported and (chosen.late or work.durations):
            self._reported, end = news, local_time(now + chosen.seconds)
            if chosen.late:
                self._say(f"the deadline cannot be met; the earliest end is {end}")
            else:
                self._say(f"hosts at once: {chosen.needed}; the expected end is {end}")
        return chosen.at_once

    def _spare_room(self, out: Sequence[str], waiting: Sequence[str]) -> int:
        asked, expires, _ = self._room
        if asked != (out, waiting) or clock.monotonic() > expires:
            count = self._seen.room(out, waiting)
            self._room = (out, waiting), clock.monotonic() + _ROOM_LIFETIME, count
        return self._room[2]


def local_time(seconds: float) -> str:
    moment = datetime.datetime.fromtimestamp(seconds).astimezone()
    return moment.strftime("%Y-%m-%d %H:%M:%S %Z")
