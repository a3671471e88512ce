"""Keeps the members of an affinity group from gaining by the priority of one."""

import contextlib
import math
import time
from collections.abc import Mapping

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.exception import Refused
from nova_uniserver.policy.scheduling import affinity

_CACHE_TIME = 60.0


class GroupPriorities:
    def __init__(self, compute: ComputeApi) -> None:
        self._compute = compute
        self._groups: list[list[str]] = []
        self._read = -math.inf

    def of(self, priorities: Mapping[str, int]) -> Mapping[str, int]:
        """Return the priorities by which these servers compete for room."""
        if len(set(priorities.values())) < 2:
            return priorities
        if time.monotonic() - self._read >= _CACHE_TIME:
            # Only the order depends on this list.
            with contextlib.suppress(Refused):
                views = self._compute.server_groups()
                self._groups = [
                    v["members"] for v in views if v["policy"] == "affinity"
                ]
            self._read = time.monotonic()
        return affinity.queued_as(priorities, self._groups)
