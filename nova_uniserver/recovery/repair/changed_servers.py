"""Finds the servers that may need a repair, without listing them all."""

from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.server import Server

# Seconds by which two lists overlap, for clocks that differ and slow transactions.
_OVERLAP = 120
# A list silently leaves out a cell whose query fails. So those in the states below are
# listed again every few minutes, and all changes of the last day every hour.
_RECHECK, _RESCAN = 300, 3600
_DAY, _SAME_SECOND = 86400, 2
_IN_TROUBLE = (
    {"vm_state": "shelved"},
    {"vm_state": "shelved_offloaded"},
    {"vm_state": "error"},
    {"task_state": "shelving"},
    {"task_state": "rebuilding"},
)


class ChangedServers:
    def __init__(self, api: ComputeApi) -> None:
        self._api = api
        self._known: dict[str, Server] = {}
        self._listed = self._checked = self._scanned = 0.0

    def fetch(self, now: float) -> list[Server]:
        """Return the servers that are new or have changed, deleted ones included."""
        scan = now - self._scanned >= _RESCAN
        since = now - _DAY if scan else self._listed - _OVERLAP
        check = scan or now - self._checked >= _RECHECK
        queries = [*(_IN_TROUBLE if check else ()), times.changes_since(since)]
        found = {each.id: each for q in queries for each in self._api.servers(q)}
        changed = [each for each in found.values() if self._known.get(each.id) != each]
        self._known = found if scan else self._known | found
        # Nova keeps whole seconds. A server that has only just changed may go through a
        # task and look the same afterwards, so it counts as changed once more.
        for each in changed:
            if times.seconds(each.updated) > now - _SAME_SECOND:
                del self._known[each.id]
        self._listed, self._scanned = now, now if scan else self._scanned
        self._checked = now if check else self._checked
        return changed
