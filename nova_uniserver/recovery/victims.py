"""Looks after the servers that a scheduler has evicted, or tried to."""

import dataclasses
import datetime
import time
from typing import Any

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Conflict, Refused
from nova_uniserver.policy import aftercare
from nova_uniserver.policy.aftercare import Action, By, Case, Need, RecoverySettings
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.recovery import strays
from nova_uniserver.recovery.changes import Changes
from nova_uniserver.recovery.restoring import Evicted, Restoring
from nova_uniserver.recovery.voice import Voice
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# Seconds between two looks while a restore is being scheduled, and the most for
# which it holds up the next.
_WATCH_INTERVAL, _SCHEDULING = 0.5, 60.0


@dataclasses.dataclass
class Victims:
    compute: ComputeApi
    strays: strays.Strays
    restoring: Restoring
    voice: Voice
    priorities: PrioritySettings
    settings: RecoverySettings

    def __post_init__(self) -> None:
        self._changes = Changes(self.compute)
        #: The servers to look at again although they have not changed.
        self._unsettled: set[str] = set()
        self._evicted: dict[str, Evicted] = {}
        #: The server whose restore has not claimed its room yet, and since when.
        self._placing: tuple[str, float] | None = None

    def run(self) -> float:
        """One round. Returns the seconds until the next."""
        changed = {each.id: each for each in self._changes.fetch()}
        self._unsettled.update(changed)
        for server in list(self._unsettled):
            self._evicted.pop(server, None)
            try:
                found = changed.get(server) or self.compute.server(server)
                if not (found and self._look_after(found)):
                    self._unsettled.remove(server)
            except (Conflict, Refused) as error:
                predicate = f"waits to look after server {server}: {error}"
                self.voice.once(Kind.WAITING, predicate, server)
        if self._placing and time.time() - self._placing[1] > _SCHEDULING:
            self._placing = None
        if not self._placing and (asked := self.restoring.next(self._evicted.values())):
            self._placing = asked, time.time()
            self._unsettled.add(asked)
        interval = self.settings.interval
        return min(interval, _WATCH_INTERVAL) if self._placing else interval

    def _look_after(self, server: Server) -> bool:
        """Returns whether to look again."""
        placing = self._placing and self._placing[0] == server.id
        if placing and server.task != "unshelving":
            self._placing = None
        if server.state == "deleted":
            return False
        self.strays.drop(server)
        rank = server.rank(self.priorities)
        if not (rank.marked or server.state.startswith("shelved")):
            return strays.may_be_stuck(server)
        records = list(self.compute.actions(server.id))
        case = Case(server.state, server.task, self._actions(records), server.locked)
        need = aftercare.need(case, time.time(), self.settings)
        if need is Need.RESTORE and not server.node:
            self._evicted[server.id] = Evicted(server, rank.priority, case)
            return False
        self._meet(need, server, records)
        # A lock that is lifted changes the server.
        idle = need in (Need.NOTHING, Need.OPERATOR) or (
            not server.task and server.locked
        )
        return not idle or strays.may_be_stuck(server)

    def _meet(self, need: Need, server: Server, records: list[dict[str, Any]]) -> None:
        api, label = self.compute, events.server_label(server.name, server.id)

        def do(action: Any, kind: Kind, verb: str, why: str) -> None:
            rest = f"{label}, because {why}"
            self.voice.do(lambda: action(server.id), kind, verb, rest, server.id)

        def give_up(why: str) -> None:
            self.voice.once(
                Kind.STRANDED, f"cannot bring {label} back: {why}", server.id
            )

        if need is Need.OFFLOAD:
            do(api.offload, Kind.EVICTING, "offload", "we have shelved it")
        elif need is Need.RESTART:
            do(api.restart, Kind.RESTARTED, "restart", "our shelve of it failed")
        elif need is Need.OPERATOR:
            give_up("Nova has failed to start it")
        elif need is Need.INQUIRY:
            shelve = next(each for each in records if each["action"] == "shelve")
            # Should the request still arrive, it fails harmlessly at the snapshot.
            if server.boots_from_volume or api.has_begun(
                server.id, shelve["request_id"]
            ):
                give_up("its shelve does not end")
            else:
                do(api.reset_state, Kind.RESET, "reset", "our shelve of it never began")

    def _actions(self, records: list[dict[str, Any]]) -> list[Action]:
        who = {self.compute.user(): By.US, None: By.NOVA}
        return [
            Action(
                each["action"],
                who.get(each["user_id"], By.SOMEONE),
                datetime.datetime.fromisoformat(each["start_time"] + "Z").timestamp(),
                failed=bool(each["message"]),
            )
            for each in records
            if each["action"] not in (marks.EVICT_ACTION, marks.MAKE_ROOM_ACTION)
        ]
