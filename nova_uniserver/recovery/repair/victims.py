"""Looks after the servers that a scheduler has evicted, or tried to."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from nova_uniserver.cloud import actions as action_list
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.recovery import restore
from nova_uniserver.policy.recovery.restore import (
    RecoverySettings,
    VictimCase,
    VictimNeed,
)
from nova_uniserver.recovery.moves.restores import Evicted, Restores
from nova_uniserver.recovery.repair import allocations
from nova_uniserver.recovery.repair.changed_servers import ChangedServers
from nova_uniserver.recovery.repair.snapshots import Snapshots
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor


@dataclasses.dataclass
class Victims:
    compute: ComputeApi
    strays: allocations.UnusedClaims
    restores: Restores
    wake_moves: Callable[[], None]
    executor: Executor
    priorities: PrioritySettings
    settings: RecoverySettings
    snapshots: Snapshots

    def __post_init__(self) -> None:
        self._changes = ChangedServers(self.compute)
        #: The servers to look at again although they have not changed.
        self._unsettled: set[str] = set()
        self._began = 0.0
        self._evicted: dict[str, Evicted] = {}
        #: When each shelved server left its host, at the latest.
        self._left: dict[str, float] = {}

    def run(self) -> float:
        """One round. Returns the seconds until the next."""
        self._began = time.time()
        changed = {each.id: each for each in self._changes.fetch()}
        self._unsettled.update(changed)
        # Nova keeps whole seconds, so a restore may fail without a visible change.
        for server, ended in list(self.restores.requested.items()):
            if server in self._evicted and self._evicted[server].read <= ended:
                self._unsettled.add(server)
        outages: list[Unreachable] = []
        looked_at = list(self._unsettled)
        for server in looked_at:
            self._evicted.pop(server, None)
            topic = f"looking after {server}"
            try:
                found = changed.get(server) or self.compute.server(server)
                if not (found and self._look_after(found)):
                    self._unsettled.remove(server)
            except (Conflict, Refused) as error:
                predicate = f"waits to look after server {server}: {error}"
                self.executor.report_once(Kind.WAITING, predicate, server, topic=topic)
            except Unreachable as error:
                # It may concern only this server's cell.
                outages.append(error)
            else:
                self.executor.clear_alerts(topic)
        self.snapshots.notice(looked_at, self._evicted)
        self.restores.notice(changed.values(), list(self._evicted.values()))
        if self._evicted:
            self.wake_moves()
        if outages:
            raise outages[0]
        return self.settings.interval

    def _look_after(self, server: Server) -> bool:
        """Returns whether to look again."""
        left = self._left.pop(server.id, None) or times.seconds(server.updated)
        if server.state == "shelved_offloaded":
            self._left[server.id] = left
        if server.state == "deleted":
            self.executor.clear_alerts(server.id)
            return False
        self.strays.drop(server)
        rank = server.rank(self.priorities)
        if not (rank.marked or server.state.startswith("shelved")):
            self._clear_alerts(server)
            return allocations.may_be_stuck(server)
        records = list(self.compute.actions(server.id))
        actions, now = action_list.read(records, self.compute.user()), time.time()
        case = VictimCase(server.state, server.task, actions, server.locked, left)
        need = restore.need(case, now, self.settings)
        if need in (VictimNeed.NOTHING, VictimNeed.PATIENCE):
            self._clear_alerts(server)
        if need is VictimNeed.RESTORE and not server.node:
            if server.has_volumes:
                server = self.compute.with_root_disk(server)
            if self._failed_on_its_host(server, records):
                self._give_up(server, "Nova has failed to start it")
            self._evicted[server.id] = Evicted(server, case, self._began)
            return False
        met = self._meet(need, server, records)
        if need is VictimNeed.OPERATOR and (
            due := restore.next_restart(case, self.settings)
        ):
            if now >= due:
                self._meet(VictimNeed.RESTART, server, records)
            return True
        if not met and need is not VictimNeed.NOTHING and restore.stuck(case, now):
            self._give_up(server, f"its task {server.task} does not end")
        # A lock that is lifted changes the server.
        idle = need in (VictimNeed.NOTHING, VictimNeed.OPERATOR) or (
            not server.task and server.locked
        )
        # Nova marks a failed stop as failed only after it has cleared the task.
        stopping = case.state != "stopped" and restore.awaits_stop(case, now)
        return not idle or stopping or allocations.may_be_stuck(server)

    def _clear_alerts(self, server: Server) -> None:
        """Let the alerts about a server fire again, if it is sound on a host."""
        if server.state in ("active", "stopped") and not server.task:
            self.executor.clear_alerts(server.id)

    def _meet(
        self, need: VictimNeed, server: Server, records: list[dict[str, Any]]
    ) -> bool:
        """Returns whether anything was done or reported."""
        api, label = self.compute, events.server_label(server.name, server.id)

        def do(action: Any, kind: Kind, verb: str, why: str) -> None:
            rest = f"{label}, because {why}"
            self.executor.run(lambda: action(server.id), kind, verb, rest, server.id)

        if need is VictimNeed.OFFLOAD:
            do(api.offload, Kind.EVICTING, "offload", "we have shelved it")
        elif need is VictimNeed.RESTART:
            do(api.restart, Kind.RESTARTED, "restart", "our shelve of it failed")
        elif need is VictimNeed.STOP:
            do(api.stop, Kind.REPAIRED, "stop", "it did not run when it was evicted")
        elif need is VictimNeed.RESET:
            do(api.reset_state, Kind.RESET, "reset", "our shelve of it failed")
        elif need is VictimNeed.OPERATOR:
            verb = "stop" if records[0]["action"] == "stop" else "start"
            self._give_up(server, f"Nova has failed to {verb} it")
        elif need is VictimNeed.INQUIRY and self._may_reset(server, records):
            do(api.reset_state, Kind.RESET, "reset", "our shelve of it never began")
        else:
            return False
        return True

    def _may_reset(self, server: Server, records: list[dict[str, Any]]) -> bool:
        """Should the request still arrive, only a snapshot would make it fail."""
        shelve = next(each for each in records if each["action"] == "shelve")
        begun = self.compute.steps(server.id, shelve["request_id"])
        return not (begun or self.compute.with_root_disk(server).boots_from_volume)

    def _failed_on_its_host(
        self, server: Server, records: list[dict[str, Any]]
    ) -> bool:
        """Return whether its last restore found a host, and failed there."""
        last = next(
            each
            for each in records
            if not each["action"].startswith(restore.ENTRY_PREFIX)
        )
        if last["action"] != "unshelve" or not last["message"]:
            return False
        steps = self.compute.steps(server.id, last["request_id"])
        return "compute_unshelve_instance" in steps

    def _give_up(self, server: Server, why: str) -> None:
        label = events.server_label(server.name, server.id)
        self.executor.report_once(
            Kind.STRANDED, f"cannot bring {label} back: {why}", server.id
        )
