"""Keeps a request from evicting servers and then failing on its project's quota.

Nova counts a new server only after the scheduler has answered, and then counts it even
if it has found no host. So a later request can take the quota of one that is still
making room, and a refusal does not prevent that. The later request must wait instead.
All workers read the order of the requests from Nova's database.
"""

import dataclasses
import datetime
import time
from collections.abc import Sequence
from typing import Any

from oslo_utils import timeutils

from nova_uniserver.compat import cells, quota
from nova_uniserver.compat.quota import Pending
from nova_uniserver.exception import Conflict
from nova_uniserver.policy import priority
from nova_uniserver.policy.scheduling import budget, preemption
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler.preemption.cap import Seats
from nova_uniserver.scheduler.preemption.newcomer import Declined
from nova_uniserver.scheduler.preemption.tools import Tools

_PAUSE = 0.5


@dataclasses.dataclass(frozen=True)
class _Line:
    """A project's pending servers, as one request finds them."""

    earlier: Sequence[Pending] = ()
    own: Sequence[Pending] = ()
    later: Sequence[Pending] = ()


class QuotaQueue:
    def __init__(self, tools: Tools, rpc_timeout: float) -> None:
        self._tools = tools
        # Nova no longer waits for the answer to an older request.
        self._lifetime = datetime.timedelta(seconds=rpc_timeout)
        self._waiting = Seats(tools.settings.at_once)
        self._outage = Outage("The scheduler", "check a project's quota")

    def await_turn(self, spec: Any, deadline: float) -> None:
        """Wait while this request could take the quota of an earlier one that evicts.

        A request that may evict waits for any earlier one that could take its own.
        """
        if self._tools.dry_run or not self._tools.settings.preempt_on:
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
        line, project = self._line(spec), spec.project_id
        if not line.own:
            return
        rivals = list(line.earlier)
        places = self._waiting.places(budget.account(Purpose.BOOT, project))
        if len({each.request for each in line.later}) > places:
            # Not all of them can be made to wait.
            rivals += line.later
        if quota.allows(project, [*rivals, *line.own]):
            return
        if rivals and quota.allows(project, line.own):
            # A server counts twice for a moment, as Nova creates it in its cell.
            raise Conflict("other requests of its project may use up the quota")
        raise Declined("it would exceed the quota of its project or user")

    def _await(self, spec: Any, ahead: set[str], deadline: float) -> None:
        account = budget.account(Purpose.BOOT, spec.project_id)
        with self._waiting.taken(account) as seated:
            while seated and ahead and time.time() < deadline:
                time.sleep(_PAUSE)
                if not ahead <= {each.server for each in self._line(spec).earlier}:
                    ahead = self._ahead(spec)

    def _ahead(self, spec: Any) -> set[str]:
        """Return the servers for which this request must wait."""
        line, project = self._line(spec), spec.project_id
        evicts = any(self._may_evict(each, project) for each in line.own)
        ahead = {
            s.server for s in line.earlier if evicts or self._may_evict(s, project)
        }
        if ahead and quota.allows(project, [*line.earlier, *line.own]):
            return set()
        return ahead

    def _may_evict(self, server: Pending, project: str) -> bool:
        tools = self._tools
        rank = priority.rank(
            server.flavor, server.extra_specs, project, tools.priorities
        )
        return preemption.may_preempt(rank, Purpose.BOOT, tools.settings)

    def _line(self, spec: Any) -> _Line:
        """Return the line around a request. It is empty for one without a recheck."""
        moves = "ignore_hosts" in spec and spec.ignore_hosts
        if moves or not quota.rechecks(boot=cells.of(spec) is None):
            return _Line()
        since = timeutils.utcnow() - self._lifetime
        found = quota.pending(spec.project_id, since, cells.of(spec))
        own = next((s.request for s in found if s.server == spec.instance_uuid), None)
        if own is None:
            return _Line()
        requests = list(dict.fromkeys(each.request for each in found))
        earlier = set(requests[: requests.index(own)])
        return _Line(
            [each for each in found if each.request in earlier],
            [each for each in found if each.request == own],
            [each for each in found if each.request not in {*earlier, own}],
        )
