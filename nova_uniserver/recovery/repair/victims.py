"""Repairs the servers that a scheduler has evicted, and lists those to restore."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud import actions as action_list
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Conflict, Refused, Unreachable
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import restore
from nova_uniserver.policy.recovery.restore import ENTRY_PREFIX, VictimCase, VictimNeed
from nova_uniserver.policy.repair.allocations import may_be_stuck
from nova_uniserver.recovery.moves.restores import Evicted, Restores
from nova_uniserver.recovery.notices import NoticeUpkeep
from nova_uniserver.recovery.repair.allocations import AllocationRepair
from nova_uniserver.recovery.repair.changed_servers import ChangedServers
from nova_uniserver.recovery.repair.snapshots import Snapshots
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor


@dataclasses.dataclass
class Victims:
    compute: ComputeApi
    allocations: AllocationRepair
    restores: Restores
    wake_moves: Callable[[], None]
    executor: Executor
    priorities: PrioritySettings
    settings: restore.RecoverySettings
    snapshots: Snapshots
    notices: NoticeUpkeep

    def __post_init__(self) -> None:
        self._changes = ChangedServers(self.compute)
        #: The servers to check again although they have not changed.
        self._due: set[str] = set()
        self._evicted: dict[str, Evicted] = {}
        #: When each shelved server left its host, at the latest.
        self._left: dict[str, float] = {}

    def run(self) -> float:
        """Check the servers that have changed. Return the seconds to wait."""
        now = clock.now()
        changed = {each.id: each for each in self._changes.fetch(now)}
        self._due.update(changed)
        # Nova keeps whole seconds, so a restore may fail without a visible change.
        for server, ended in list(self.restores.requested.items()):
            if server in self._evicted and self._evicted[server].read <= ended:
                self._due.add(server)
        outages: list[Unreachable] = []
        checked = list(self._due)
        for server in checked:
            self._evicted.pop(server, None)
            topic = f"repair of {server}"
            try:
                found = changed.get(server) or self.compute.server(server)
                if not (found and self._check(found, now)):
                    self._due.remove(server)
            except (Conflict, Refused) as error:
                predicate = f"waits to check server {server}: {error}"
                self.executor.report_once(
                    Kind.WAITING, predicate, server, topic=topic, reason="api_refused"
                )
            except Unreachable as error:
                # It may concern only this server's cell.
                outages.append(error)
            else:
                self.executor.clear_alerts(topic)
        self.snapshots.update(checked, self._evicted)
        self.restores.update(changed.values(), list(self._evicted.values()))
        if self._evicted:
            self.wake_moves()
        self.notices.run(changed.values())
        if outages:
            raise outages[0]
        return self.settings.interval

    def _check(self, server: Server, now: float) -> bool:
        """Repair a server, or list it for its restore. Return whether to poll it."""
        left = self._left.pop(server.id, None) or times.seconds(server.updated)
        if server.state == "shelved_offloaded":
            self._left[server.id] = left
        if server.state == "deleted":
            self.executor.clear_alerts(server.id)
            return False
        self.allocations.release_unused(server)
        shelved = server.state.startswith("shelved")
        may_be_victim = shelved or server.rank(self.priorities).marked
        records = list(self.compute.actions(server.id)) if may_be_victim else []
        actions = action_list.read(records, self.compute.user())
        case = VictimCase(server.state, server.task, actions, server.locked, left)
        need = restore.need(case, now, self.settings)
        sound = server.state in ("active", "stopped") and not server.task
        if sound and need in (VictimNeed.NOTHING, VictimNeed.WAIT):
            self.executor.clear_alerts(server.id)
        if need is VictimNeed.RESTORE and not server.node:
            if server.has_volumes:
                server = self.compute.with_root_disk(server)
            if self._failed_on_its_host(server, records):
                self._act(server, VictimNeed.ALERT, restore.START_FAILED)
            self._evicted[server.id] = Evicted(server, case, now)
            return False
        lost = need is VictimNeed.CHECK_SHELVE and self._shelve_is_lost(server, records)
        for step, why in restore.plan_repair(
            case, now, self.settings, shelve_lost=lost
        ):
            self._act(server, step, why)
        stuck = may_be_stuck(server.task)
        return restore.needs_polling(case, now, self.settings) or stuck

    def _act(self, server: Server, step: VictimNeed, why: Reason) -> None:
        api, label = self.compute, events.server_label(server.name, server.id)
        if step is VictimNeed.ALERT:
            predicate = f"cannot bring {label} back: {why}"
            self.executor.report_once(
                Kind.STRANDED, predicate, server.id, reason=why.code
            )
            return
        call, kind, verb = {
            VictimNeed.OFFLOAD: (api.offload, Kind.EVICTING, "offload"),
            VictimNeed.RESTART: (api.restart, Kind.RESTARTED, "restart"),
            VictimNeed.STOP: (api.stop, Kind.REPAIRED, "stop"),
            VictimNeed.RESET: (api.reset_state, Kind.RESET, "reset"),
        }[step]
        action, rest = functools.partial(call, server.id), f"{label}, because {why}"
        self.executor.run(action, kind, verb, rest, server.id, reason=why.code)

    def _shelve_is_lost(self, server: Server, records: list[dict[str, Any]]) -> bool:
        """Return whether no host has begun its shelve, and a late one would fail."""
        shelve = next(each for each in records if each["action"] == "shelve")
        begun = self.compute.steps(server.id, shelve["request_id"])
        # Only the snapshot makes a late shelve fail, and a root volume needs none.
        return not (begun or self.compute.with_root_disk(server).boots_from_volume)

    def _failed_on_its_host(
        self, server: Server, records: list[dict[str, Any]]
    ) -> bool:
        """Return whether its last restore found a host, and failed there."""
        last = next(r for r in records if not r["action"].startswith(ENTRY_PREFIX))
        if last["action"] != "unshelve" or not last["message"]:
            return False
        steps = self.compute.steps(server.id, last["request_id"])
        return "compute_unshelve_instance" in steps
