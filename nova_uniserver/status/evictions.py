"""Reads past evictions from the servers' lists of actions."""

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent import futures

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks, times
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import charges
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy.scheduling.budget import Account
from nova_uniserver.policy.scheduling.preemption import CAP_WINDOW
from nova_uniserver.policy.scheduling.victims import low_priority


def of_last_hour(
    api: ComputeApi, options: cfg.ConfigOpts, readers: int = 1
) -> Mapping[Account, int]:
    """Return the evictions that count against the cap, with all projects as one.

    Each server that has changed and is a possible victim costs a call.
    """
    since = clock.now() - CAP_WINDOW
    changed = api.servers(times.changes_since(since))

    def accounts(server: Server) -> Iterator[Account]:
        for started, request, _ in _evictions(api, server.id):
            if started > since:
                events = api.events(server.id, request)
                note = next((each.get("traceback") for each in events), None)
                yield charges.decode(note, request)

    settings = conf.preemption.settings(options)
    priorities = conf.priority.settings(options)
    low = [each for each in changed if low_priority(each.rank(priorities), settings)]
    if readers == 1:
        # The recovery service's watchdog counts only the calls of a loop's own thread.
        return Counter(account for each in low for account in accounts(each))
    with futures.ThreadPoolExecutor(readers) as pool:
        return sum(pool.map(Counter, map(accounts, low)), Counter[Account]())


def last_time(api: ComputeApi, server: str) -> float:
    """Return when the server was last evicted, or 0."""
    return max((when for when, _, went in _evictions(api, server) if went), default=0)


def _evictions(api: ComputeApi, server: str) -> list[tuple[float, str, bool]]:
    """Return the time and request ID of each eviction, and whether it succeeded."""
    return [
        (times.seconds(a["start_time"]), a["request_id"], not a["message"])
        for a in api.actions_if_any(server)
        if a["action"] == marks.EVICT_ACTION
    ]
