"""nova-uniserver server history"""

import argparse
import re
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import fleet, output
from nova_uniserver.exception import BadInput

if TYPE_CHECKING:
    from nova_uniserver.cloud.compute import ComputeApi

COLUMNS = ("time", "action", "by", "source", "destination", "result", "meaning")
_US = "uniserver"
# The kind of migration that each action begins.
_MOVES = {
    "live-migration": "live-migration",
    "migrate": "migration",
    "resize": "resize",
    "evacuate": "evacuation",
}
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


class ServerHistory(fleet.FleetCommand, output.Table):
    """Show what has been done to a server, by whom and why."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument("server", metavar="SERVER", help="its ID or its name")
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.cloud.marks.aggregate import MarkStore
        from nova_uniserver.status import servers

        api = self.connect(parsed_args)
        server = _find(api, parsed_args.server)
        actions = list(api.actions(server))[::-1]
        moves = api.migrations_of(server)[::-1]
        ours, rows = servers.our_users(MarkStore(api).read(), actions), []
        for index, action in enumerate(actions):
            name, user = action["action"], action["user_id"]
            move = _move(action, actions[index + 1 :], moves)
            rows.append(
                (
                    f"{action['start_time'][:19]}Z",
                    name,
                    _US if user in ours else user or "nova",
                    move.get("source_compute"),
                    move.get("dest_compute"),
                    move.get("status") or ("error" if action["message"] else None),
                    _MEANINGS.get(name) if user in ours else None,
                )
            )
        return COLUMNS, rows


def _move(
    action: Mapping[str, Any], later: list[dict[str, Any]], moves: list[dict[str, Any]]
) -> Mapping[str, Any]:
    """Takes the action's migration from the list. A lost request has none."""
    kind, began = _MOVES.get(action["action"]), action["start_time"][:19]
    again = (each["start_time"][:19] for each in later if each["action"] in _MOVES)
    until = next(again, "9999")
    for move in moves:
        if move["migration_type"] == kind and began <= move["created_at"][:19] <= until:
            moves.remove(move)
            return move
    return {}


def _find(api: "ComputeApi", word: str) -> str:
    """By its ID, even a deleted server has a history."""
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
