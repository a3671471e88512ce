"""Sends a victim away, and watches until its room is really free."""

import dataclasses
import time
from collections.abc import Sequence
from http import HTTPStatus

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.scheduling.preemption import EvictionAction

# Seconds between two looks, at first and at most.
_FIRST_PAUSE, _LAST_PAUSE = 0.1, 2.0


@dataclasses.dataclass
class Departure:
    api: ComputeApi
    server: str
    node: str
    action: EvictionAction
    gone: bool = False
    #: Why it stays.
    failure: str | None = None
    _offloading: bool = False

    def begin(self) -> None:
        shelve = self.action is EvictionAction.SHELVE
        try:
            (self.api.shelve if shelve else self.api.force_delete)(self.server)
        except Refused as error:
            self.gone = error.status == HTTPStatus.NOT_FOUND
            if not self.gone:
                self.failure = f"Nova refused to {self.action} it: {error}"
        except Unreachable:
            # Perhaps only the answer was lost.
            self.look()

    def look(self) -> None:
        found = self.api.server(self.server)
        if found is None or found.node != self.node:
            self.gone = True
        elif found.task or found.state == "shelved_offloaded":
            return
        elif found.state == "shelved" and not self._offloading:
            self._offload()
        else:
            self.failure = f"Nova failed to {self.action} it"

    def _offload(self) -> None:
        """With shelved_offload_time, Nova would keep its disk and its room."""
        try:
            self.api.offload(self.server)
        except Refused as error:
            # A conflict means that somebody else has asked first.
            if error.status != HTTPStatus.CONFLICT:
                self.failure = f"Nova refused to offload it: {error}"
        self._offloading = True


def watch(departures: Sequence[Departure], deadline: float) -> None:
    """Return when each has gone or failed."""
    pause = _FIRST_PAUSE
    while pending := [each for each in departures if not (each.gone or each.failure)]:
        time.sleep(max(0, min(pause, deadline - time.time())))
        pause = min(pause * 1.3, _LAST_PAUSE)
        for each in pending:
            late, why = time.time() >= deadline, "it has not gone in time"
            try:
                each.look()
            except (Refused, Unreachable) as error:
                why = f"Nova does not say whether it has gone: {error}"
            if late and not each.gone:
                for other in pending:
                    other.failure = None if other.gone else other.failure or why
                return
