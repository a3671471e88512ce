"""Deletes the snapshots of victims that do not need them any more.

Nova deletes one with the token of whoever unshelves or deletes its server, and the
server's owner has no right to. Glance's list is the only memory.
"""

import dataclasses
import math
import threading
from collections.abc import Collection
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud import actions as action_list
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.images import ImageApi, Snapshot
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery.restore import STUCK
from nova_uniserver.policy.repair import snapshots
from nova_uniserver.policy.repair.snapshots import SnapshotCase
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

# Every so many rounds all snapshots are checked, whether or not anything has changed.
_FULL_ROUNDS = 30
# The steps in which a host gives a shelved server its disk back, and in which it starts
# one that was not offloaded.
_SPAWN, _START = "compute_unshelve_instance", "compute_start_instance"


@dataclasses.dataclass
class Snapshots:
    compute: ComputeApi
    images: ImageApi
    executor: Executor
    interval: float

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        #: The servers whose snapshots are checked in the next round.
        self._changed: set[str] = set()
        self._evicted: frozenset[str] = frozenset()
        self._swept = -math.inf

    def update(self, changed: Collection[str], evicted: Collection[str]) -> None:
        """Note the servers that have changed, and all that await their restore."""
        with self._lock:
            self._changed.update(changed)
            self._evicted = frozenset(evicted)

    def run(self) -> float:
        """Check the snapshots that are due. Return the seconds to wait."""
        now = clock.monotonic()
        full = now - self._swept >= _FULL_ROUNDS * self.interval
        with self._lock:
            changed, evicted, self._changed = self._changed, self._evicted, set()
        if not (full or changed - evicted):
            return self.interval
        # Should this round break off, the next makes up for it.
        swept, self._swept = now if full else self._swept, -math.inf
        outages = []
        for each in list(self.images.our_snapshots()):
            if each.server in evicted or each.protected:
                continue
            try:
                if full or each.server in changed:
                    self._check(each)
            except Refused as error:
                why = Reason("api_refused", f"a request was refused: {error}")
                self._keep(each, Kind.WAITING, why)
            except Unreachable as error:
                # It may concern only this server's cell.
                outages.append(error)
        if outages:
            raise outages[0]
        self._swept = swept
        return self.interval

    def _check(self, snapshot: Snapshot) -> None:
        case = self._case(snapshot)
        if snapshots.judge(case) in snapshots.UNNEEDED:
            built = next(iter(self.compute.built_from(snapshot.id)), None)
            case = dataclasses.replace(case, base_of=built)
        why = snapshots.judge(case)
        if why is snapshots.SERVER_UNKNOWN or case.base_of:
            self._keep(snapshot, Kind.WAITING if case.base_of else Kind.LEFTOVERS, why)
        elif why in snapshots.UNNEEDED:
            self.executor.run(
                lambda: self.images.delete(snapshot.id),
                Kind.SNAPSHOT_DELETED,
                "delete",
                f"{_label(snapshot)}, because {why}",
                snapshot.server,
                reason=why.code,
            )
            self.executor.clear_alerts(snapshot.id)

    def _case(self, snapshot: Snapshot) -> SnapshotCase:
        """Read the server by its ID, which fails loudly if its cell is lost.

        The actions come last, so that they explain the state.
        """
        api, uuid = self.compute, snapshot.server
        server = api.server(uuid)
        deleted = not server and uuid in api.deleted_servers({"uuid": uuid})
        records = api.actions_if_any(uuid)
        return SnapshotCase(
            server.state if server else "deleted" if deleted else None,
            server.task if server else None,
            bool(server and server.node),
            action_list.read(records, self.compute.user()),
            unshelved=bool(server) and self._unshelved(snapshot.server, records),
            complete=snapshot.complete or self.images.complete(snapshot.id),
            records_resets=self.compute.is_newer_than_ocata(),
        )

    def _unshelved(self, server: str, records: list[dict[str, Any]]) -> bool:
        """Return whether a host has given the server its disk since our last shelve."""
        user = self.compute.user()
        lost = snapshots.may_have_lost_disk(action_list.read(records, user))
        intact = self.compute.is_newer_than_ocata() and not lost
        steps = (_SPAWN, _START) if intact else (_SPAWN,)
        for each in records:
            if (each["action"], each["user_id"]) == ("shelve", user):
                break
            if each["action"] != "unshelve" or each["message"]:
                continue
            if self.compute.succeeded(server, each["request_id"], steps):
                return True
            # The host records its success a moment after it has changed the server.
            if clock.now() - times.seconds(each["start_time"]) < STUCK:
                with self._lock:
                    self._changed.add(server)
        return False

    def _keep(self, snapshot: Snapshot, kind: Kind, why: Reason) -> None:
        predicate = f"keeps {_label(snapshot)}, because {why}"
        self.executor.report_once(
            kind, predicate, snapshot.server, topic=snapshot.id, reason=why.code
        )


def _label(snapshot: Snapshot) -> str:
    return f"the snapshot {snapshot.id} of server {snapshot.server}"
