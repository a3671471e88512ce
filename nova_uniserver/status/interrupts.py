"""Reads how often the servers of a flavor have been interrupted."""

from collections.abc import Mapping, Sequence
from concurrent import futures
from http import HTTPStatus
from typing import Any, NamedTuple

from nova_uniserver.cloud import flavors, times
from nova_uniserver.cloud.api import suppress_refusal
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.exception import check_known
from nova_uniserver.policy.checkpoints import interrupts
from nova_uniserver.status.servers import our_users

DAYS = 90
#: Each server costs one request, so at most this many are read.
MOST_SERVERS = 500
_AT_ONCE = 4
_RUNNING = ("active", "resized")
_LAUNCHED = "OS-SRV-USG:launched_at"

View = Mapping[str, Any]


class FlavorHistory(NamedTuple):
    tally: interrupts.Tally
    servers_read: int
    servers_found: int
    #: False if the login sees only the servers of its own project.
    all_projects: bool


def read(api: ComputeApi, name_or_id: str, now: float) -> FlavorHistory:
    """Return the history of those servers of the flavor that the login may see."""
    query, since = {"flavor": _flavor_id(api, name_or_id)}, now - DAYS * 86400
    all_projects, stored = False, None
    with suppress_refusal(HTTPStatus.FORBIDDEN):
        found = _servers(api, {**query, "all_tenants": "1"}, since)
        all_projects = True
        stored = MarkStore(api).read()
    if not all_projects:
        found = _servers(api, query, since)
    # IDs are random, so the lowest are a fair sample, and the same one each time.
    sample = sorted(found)[:MOST_SERVERS]
    with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        actions = dict(zip(sample, pool.map(api.actions_if_any, sample), strict=True))
    ours = our_users(stored, (each for own in actions.values() for each in own))
    lives = (_life(found[server], own[::-1], now) for server, own in actions.items())
    tally = interrupts.tally(lives, ours, since)
    return FlavorHistory(tally, len(sample), len(found), all_projects)


def _flavor_id(api: ComputeApi, word: str) -> str:
    listed = flavors.listed(api)
    ids = {key: each.id for each in listed for key in (each.name, each.id)}
    check_known(word, ids, "--flavor: no flavor has the name or the ID")
    return ids[word]


def _servers(api: ComputeApi, query: dict[str, str], since: float) -> dict[str, View]:
    """Return by ID the servers that have ever started, unless deleted before then."""
    # Only this filter shows a tenant deleted servers, but it omits unchanged ones.
    return {
        view["id"]: view
        for filters in (query, query | times.changes_since(since))
        for view in api.pages("/servers/detail", filters, "servers", "id")
        if view.get(_LAUNCHED)
    }


def _life(server: View, records: Sequence[View], now: float) -> interrupts.ServerLife:
    """Return the server's life, from its actions with the oldest first."""
    actions = [
        interrupts.Action(
            each["action"],
            times.seconds(each["start_time"]),
            each["user_id"],
            by_owner=each["project_id"] == server["tenant_id"],
            failed=bool(each["message"]),
        )
        for each in records
    ]
    resizes = (a for a in actions if a.name in ("resize", "revertResize"))
    runs = server["status"] != "DELETED" and server["OS-EXT-STS:vm_state"] in _RUNNING
    return interrupts.ServerLife(
        actions,
        launched=times.seconds(server[_LAUNCHED]),
        end=now if runs else times.seconds(server["updated"]),
        resized=max((each.time for each in resizes if not each.failed), default=0),
    )
