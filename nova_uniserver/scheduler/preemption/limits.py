"""Limits the requests that make room at once, and keeps them within their quota.

Nova counts a new server only after the scheduler has answered, and then counts it even
if it has found no host. So a later request can take the quota of one that is still
making room, and a refusal does not prevent that. The later request must wait instead.
All workers read the order of the requests from Nova's database.
"""

import collections
import contextlib
import dataclasses
import datetime
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oslo_utils import timeutils

from nova_uniserver import clock
from nova_uniserver.compat import cells, quota
from nova_uniserver.compat.quota import PendingServer
from nova_uniserver.exception import Conflict
from nova_uniserver.policy import priority
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import budget, preemption
from nova_uniserver.policy.scheduling.budget import Account, Budget, EvictionCause
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler.dependencies import WHO, Dependencies
from nova_uniserver.scheduler.preemption import history

_PAUSE = 0.5


@dataclasses.dataclass
class Declined(Exception):
    """Nobody is evicted for this request."""

    reason: Reason


class RequestLimiter:
    """The limit on the requests that occupy one worker's threads for long."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self._taken = collections.Counter[Account]()

    @contextlib.contextmanager
    def admit(self, account: Account) -> Iterator[bool]:
        """Yield whether the request may go on. It counts until the block ends."""
        # The cells are asked outside the lock, for which rescues wait too.
        admitted = self._take(self._budget, account) or (
            account.cause is EvictionCause.REQUEST
            and history.only_project(account.project)
            and self._take(self._budget.unshared(), account)
        )
        try:
            yield admitted
        finally:
            with self._lock:
                self._taken -= collections.Counter({account: int(admitted)})

    def places(self, account: Account) -> int:
        """Return how many requests of the account could be admitted at once now."""
        with self._lock:
            left = self._budget.left(account, self._taken)
            return self._taken[account] + max(left, 0)

    def _take(self, budget: Budget, account: Account) -> bool:
        with self._lock:
            if free := budget.left(account, self._taken) > 0:
                self._taken[account] += 1
            return free


class _Queue(NamedTuple):
    """A project's pending servers, as one request finds them."""

    earlier: Sequence[PendingServer] = ()
    own: Sequence[PendingServer] = ()
    later: Sequence[PendingServer] = ()


class QuotaQueue:
    """Keeps a request from evicting servers and then failing on its quota."""

    def __init__(self, deps: Dependencies, rpc_timeout: float) -> None:
        self._deps = deps
        # Nova no longer waits for the answer to an older request.
        self._lifetime = datetime.timedelta(seconds=rpc_timeout)
        self._waiting = RequestLimiter(deps.settings.at_once)
        self._outage = Outage(WHO, "check a project's quota", reason="quota_check")

    def await_turn(self, spec: Any, deadline: float) -> None:
        """Wait while this request could take the quota of an earlier one that evicts.

        A request that may evict waits for any earlier one that could take its own.
        """
        if self._deps.executor.dry_run or not self._deps.settings.preempt_on:
            return
        try:
            if ahead := self._ahead(spec):
                self._await(spec, ahead, deadline)
        except Exception as error:
            self._outage.failed(error)
        else:
            self._outage.worked()

    def check(self, spec: Any) -> None:
        """Raise Declined or Conflict unless the request will pass Nova's recheck."""
        queue, project = self._queue(spec), spec.project_id
        if not queue.own:
            return
        rivals = list(queue.earlier)
        places = self._waiting.places(budget.account(Purpose.BOOT, project))
        if len({each.request for each in queue.later}) > places:
            # Not all of them can be made to wait.
            rivals += queue.later
        if quota.allows(project, [*rivals, *queue.own]):
            return
        if rivals and quota.allows(project, queue.own):
            # A server counts twice for a moment, as Nova creates it in its cell.
            raise Conflict("other requests of its project may use up the quota")
        text = "it would exceed the quota of its project or user"
        raise Declined(Reason("over_quota", text))

    def _await(self, spec: Any, ahead: set[str], deadline: float) -> None:
        account = budget.account(Purpose.BOOT, spec.project_id)
        with self._waiting.admit(account) as admitted:
            while admitted and ahead and clock.now() < deadline:
                time.sleep(_PAUSE)
                if not ahead <= {each.server for each in self._queue(spec).earlier}:
                    ahead = self._ahead(spec)

    def _ahead(self, spec: Any) -> set[str]:
        """Return the servers for which this request must wait."""
        queue, project = self._queue(spec), spec.project_id
        evicts = any(self._may_evict(each, project) for each in queue.own)
        ahead = {
            s.server for s in queue.earlier if evicts or self._may_evict(s, project)
        }
        if ahead and quota.allows(project, [*queue.earlier, *queue.own]):
            return set()
        return ahead

    def _may_evict(self, server: PendingServer, project: str) -> bool:
        deps, specs = self._deps, server.extra_specs
        rank = priority.rank(server.flavor, specs, project, deps.priorities)
        return preemption.may_preempt(rank, Purpose.BOOT, deps.settings)

    def _queue(self, spec: Any) -> _Queue:
        """Return the queue around a request. It is empty without a recheck."""
        moves = "ignore_hosts" in spec and spec.ignore_hosts
        if moves or not quota.rechecks(boot=cells.of(spec) is None):
            return _Queue()
        since = timeutils.utcnow() - self._lifetime
        found = quota.pending(spec.project_id, since, cells.of(spec))
        own = next((s.request for s in found if s.server == spec.instance_uuid), None)
        if own is None:
            return _Queue()
        requests = list(dict.fromkeys(each.request for each in found))
        earlier = set(requests[: requests.index(own)])
        return _Queue(
            [each for each in found if each.request in earlier],
            [each for each in found if each.request == own],
            [each for each in found if each.request not in {*earlier, own}],
        )
