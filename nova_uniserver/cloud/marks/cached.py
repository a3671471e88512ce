"""Reads the marks in a time that does not grow with the fleet.

Nova takes seconds to list the aggregates of thousands of hosts, and that slows its
other requests too. Nearly all of that list is racks and trust, which seldom change.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import NAME, TRUST_REVISION, MarkStore
from nova_uniserver.exception import Refused

# A list with more hosts and keys than this is kept, for this many seconds.
_LARGE, _LIFETIME = 500, 300.0


class CachingMarkStore(MarkStore):
    """Keeps a large fleet's racks for a time. All other marks are always current."""

    def __init__(self, api: ComputeApi, rack_key: str | None = None) -> None:
        super().__init__(api, rack_key)
        self._kept: list[Any] = []
        self._expires = -math.inf

    def _fetch(self) -> list[Any]:
        now = clock.monotonic()
        if now < self._expires and (aggregates := self._refreshed(self._kept)):
            return aggregates
        if now >= self._expires:
            # Other threads go by the old list meanwhile.
            self._expires = now + _LIFETIME
        try:
            aggregates = super()._fetch()
        except BaseException:
            self._expires = -math.inf
            raise
        size = sum(len(each["hosts"]) + len(each["metadata"]) for each in aggregates)
        self._kept = aggregates if size > _LARGE else []
        return aggregates

    def _create(self, name: str) -> None:
        self._kept = []
        super()._create(name)

    def _set(self, aggregate: int, metadata: Mapping[str, str | None]) -> Any:
        answer = super()._set(aggregate, metadata)
        # A rack's quarantine is written in its own aggregate.
        self._kept = [
            answer["aggregate"] if e["id"] == aggregate and e["name"] != NAME else e
            for e in self._kept
        ]
        return answer

    def _refreshed(self, kept: list[Any]) -> list[Any] | None:
        """Return the list with our aggregate read again, or None if it is outdated."""
        if not (old := next((each for each in kept if each["name"] == NAME), None)):
            return None
        with contextlib.suppress(Refused):
            new = self._api.call("GET", f"/os-aggregates/{old['id']}")["aggregate"]
            revisions = {each["metadata"].get(TRUST_REVISION) for each in (old, new)}
            if new["name"] == NAME and len(revisions) == 1:
                return [new if each is old else each for each in kept]
        return None
