"""Reads past evictions from the compute API, as a scheduler does from the databases."""

import collections
import datetime
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from http import HTTPStatus
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud import marks, times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import charges
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.scheduling.budget import Account
from nova_uniserver.policy.scheduling.preemption import CAP_WINDOW

_READERS = 8


def last_hour(
    compute: ComputeApi, possible: Callable[[Server], bool]
) -> Mapping[Account, int]:
    """Return the evictions that count against the cap, with all projects as one.

    Each server that has changed and is a possible victim costs a call.
    """
    since = clock.now() - CAP_WINDOW
    when = datetime.datetime.fromtimestamp(since, datetime.UTC)
    changed = compute.servers({"changes-since": f"{when:%Y-%m-%dT%H:%M:%SZ}"})

    def accounts(server: Server) -> list[Account]:
        return [
            _account(compute, server.id, each["request_id"])
            for each in _entries(compute, server.id)
            if _started(each) > since
        ]

    with futures.ThreadPoolExecutor(_READERS) as pool:
        found = pool.map(accounts, filter(possible, changed))
        return collections.Counter(account for each in found for account in each)


def last_evicted(compute: ComputeApi, servers: Iterable[str]) -> dict[str, float]:
    """Return when each of these servers was last evicted, or 0."""
    return {
        server: max(
            (_started(e) for e in _entries(compute, server) if not e["message"]),
            default=0,
        )
        for server in servers
    }


def _entries(compute: ComputeApi, server: str) -> list[dict[str, Any]]:
    try:
        return [a for a in compute.actions(server) if a["action"] == marks.EVICT_ACTION]
    except Refused as error:
        # It has no cell yet, or has been deleted and archived.
        if error.status == HTTPStatus.NOT_FOUND:
            return []
        raise


def _account(compute: ComputeApi, server: str, request: str) -> Account:
    notes = (each.get("traceback") for each in compute.events(server, request))
    return charges.decode(next(notes, None), request)


def _started(action: Mapping[str, Any]) -> float:
    return times.seconds(action["start_time"])
