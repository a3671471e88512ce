"""Deletes the snapshots of victims that no longer need them.

Nova deletes one with the token of whoever unshelves or deletes its server, and the
server's owner has no right to. Glance's list is the only memory.
"""

import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Collection
from http import HTTPStatus
from typing import Any

from nova_uniserver.cloud import actions as action_list
from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.images import ImageApi, Snapshot
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.recovery.restore import STUCK
from nova_uniserver.policy.repair import snapshots
from nova_uniserver.policy.repair.snapshots import SnapshotCase, SnapshotUse
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

# Every so many rounds all snapshots are looked at, whether or not anything has changed.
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
        #: The servers whose snapshots are looked at in the next round.
        self._changed: set[str] = set()
        self._evicted: frozenset[str] = frozenset()
        self._swept = -math.inf

    def notice(self, changed: Collection[str], evicted: Collection[str]) -> None:
        """Note the servers that have changed, and all that await their restore."""
        with self._lock:
            self._changed.update(changed)
            self._evicted = frozenset(evicted)

    def run(self) -> float:
        """One round. Returns the seconds until the next."""
        now = time.monotonic()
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
                    self._settle(each)
            except Refused as error:
                self._report(
                    Kind.WAITING, each, f"waits to delete {_label(each)}: {error}"
                )
            except Unreachable as error:
                # It may concern only this server's cell.
                outages.append(error)
        if outages:
            raise outages[0]
        self._swept = swept
        return self.interval

    def _settle(self, snapshot: Snapshot) -> None:
        reason, label = snapshots.judge(self._case(snapshot)), _label(snapshot)
        if reason is SnapshotUse.SERVER_UNKNOWN:
            self._report(Kind.LEFTOVERS, snapshot, f"keeps {label}, because {reason}")
        elif not reason.deletes:
            return
        elif user := self._user_of(snapshot):
            why = f"server {user} was built from it"
            self._report(Kind.WAITING, snapshot, f"keeps {label}, because {why}")
        else:
            self.executor.run(
                lambda: self.images.delete(snapshot.id),
                Kind.SNAPSHOT_DELETED,
                "delete",
                f"{label}, because {reason}",
                snapshot.server,
            )
            self.executor.clear_alerts(snapshot.id)

    def _case(self, snapshot: Snapshot) -> SnapshotCase:
        """Read the server by its ID, which fails loudly if its cell is lost.

        The actions come last, so that they explain the state.
        """
        server = self.compute.server(snapshot.server)
        state = server.state if server else self._state_if_deleted(snapshot.server)
        try:
            records = list(self.compute.actions(snapshot.server))
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            records = []
        return SnapshotCase(
            state,
            server.task if server else None,
            bool(server and server.node),
            action_list.read(records, self.compute.user()),
            unshelved=bool(server) and self._unshelved(snapshot.server, records),
            complete=snapshot.complete or self.images.complete(snapshot.id),
            records_resets=self.compute.is_newer_than_ocata(),
        )

    def _state_if_deleted(self, server: str) -> str | None:
        found = self.compute.deleted_servers({"uuid": server})
        return "deleted" if server in found else None

    def _unshelved(self, server: str, records: list[dict[str, Any]]) -> bool:
        """Return whether a host has given the server its disk since our last shelve."""
        ours = ("shelve", self.compute.user())
        since = list(
            itertools.takewhile(lambda r: (r["action"], r["user_id"]) != ours, records)
        )
        # An offload that broke off may have removed the disk of a server that stayed.
        broken = not self.compute.is_newer_than_ocata() or any(
            each["action"] == "shelveOffload"
            or (each["action"] == "shelve" and each["message"])
            for each in records[: len(since) + 1]
        )
        steps = (_SPAWN,) if broken else (_SPAWN, _START)
        for each in since:
            if each["action"] != "unshelve" or each["message"]:
                continue
            if self.compute.succeeded(server, each["request_id"], steps):
                return True
            # The host records its success a moment after it has changed the server.
            if time.time() - times.seconds(each["start_time"]) < STUCK:
                self._look_again(server)
        return False

    def _look_again(self, server: str) -> None:
        with self._lock:
            self._changed.add(server)

    def _user_of(self, snapshot: Snapshot) -> str | None:
        """Return a server whose disk may be based on the snapshot, if there is one."""
        return next(iter(self.compute.built_from(snapshot.id)), None)

    def _report(self, kind: Kind, snapshot: Snapshot, predicate: str) -> None:
        self.executor.report_once(kind, predicate, snapshot.server, topic=snapshot.id)


def _label(snapshot: Snapshot) -> str:
    return f"the snapshot {snapshot.id} of server {snapshot.server}"
