"""Reads what has been done to a server, from Nova's actions and migrations."""

import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.migrations import COLD, EVACUATION, LIVE
from nova_uniserver.policy.priority import OVERRIDE_ACTION
from nova_uniserver.status.servers import our_users

# The kind of migration that each action begins.
_MOVES = {LIVE: LIVE, "migrate": COLD, "resize": "resize", "evacuate": EVACUATION}
# Why we take each action.
_MEANINGS = {
    "live-migration": "its host was not Reliable",
    "migrate": "its host was not Reliable, and it could not move live",
    "confirmResize": "its move was confirmed",
    "live_migration_cancel": "its migration missed the deadline",
    "live_migration_force_complete": "its migration missed the deadline",
    "evacuate": "its host had died",
    "uniserver_evict": "a server of higher priority needed its room",
    "uniserver_keep_stopped": "it did not run, and will be restored stopped",
    "stop": "it did not run when it was evicted",
    "uniserver_make_room": "others were evicted for it",
    "shelve": "it was evicted",
    "shelveOffload": "it was evicted",
    "unshelve": "it was restored",
    "reboot": "its eviction had failed",
    "resetState": "a request of ours had left it in ERROR or in a task",
    "delete": "it was given up",
}
_ADMINS = {OVERRIDE_ACTION: "an admin changed its priority or its exemption"}


class HistoryRow(NamedTuple):
    time: str
    action: str
    by: str
    source: str | None
    destination: str | None
    result: str | None
    meaning: str | None


def read(api: ComputeApi, name_or_id: str) -> Iterator[HistoryRow]:
    """Yield the server's actions, oldest first."""
    server = server_id(api, name_or_id)
    actions = list(api.actions(server))[::-1]
    moves = api.migrations_of(server)[::-1]
    ours = our_users(MarkStore(api).read(), actions)
    for index, action in enumerate(actions):
        name, user = action["action"], action["user_id"]
        move = _take_migration(action, actions[index + 1 :], moves)
        yield HistoryRow(
            f"{action['start_time'][:19]}Z",
            name,
            "uniserver" if user in ours else user or "nova",
            move.get("source_compute"),
            move.get("dest_compute"),
            move.get("status") or ("error" if action["message"] else None),
            (_MEANINGS if user in ours else _ADMINS).get(name),
        )


def _take_migration(
    action: Mapping[str, Any], later: list[dict[str, Any]], moves: list[dict[str, Any]]
) -> Mapping[str, Any]:
    """Remove the action's migration from moves, and return it. It may have none."""
    kind, began = _MOVES.get(action["action"]), action["start_time"][:19]
    again = (each["start_time"][:19] for each in later if each["action"] in _MOVES)
    until = next(again, "9999")
    for move in moves:
        if move["migration_type"] == kind and began <= move["created_at"][:19] <= until:
            moves.remove(move)
            return move
    return {}


def server_id(api: ComputeApi, word: str) -> str:
    """Return the ID for a name or an ID. A deleted server is found only by its ID."""
    try:
        return str(uuid.UUID(word))
    except ValueError:
        # Nova takes the filter for a pattern, in its database's dialect.
        pattern = re.sub(r"[^A-Za-z0-9]+", ".*", word)
    found = [s.id for s in api.servers({"name": pattern}) if s.name == word]
    if len(found) == 1:
        return found[0]
    if not found:
        raise BadInput(f"no server has the name or the ID {word!r}")
    raise BadInput(
        f"{len(found)} servers are named {word!r}, such as {found[0]}; give an ID"
    )
