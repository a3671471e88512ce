"""Turns Nova's records of a server into what the policies take."""

import datetime
from collections.abc import Iterable, Mapping
from typing import Any

from nova_uniserver.cloud import marks
from nova_uniserver.policy.aftercare import Action, By
from nova_uniserver.policy.evacuation import Move


def actions(records: Iterable[Mapping[str, Any]], our_user: str) -> list[Action]:
    who = {our_user: By.US, None: By.NOVA}
    return [
        Action(
            each["action"],
            who.get(each["user_id"], By.SOMEONE),
            seconds(each["start_time"] + "Z"),
            failed=bool(each["message"]),
        )
        for each in records
        if each["action"] not in (marks.EVICT_ACTION, marks.MAKE_ROOM_ACTION)
    ]


def moves(records: Iterable[Mapping[str, Any]]) -> list[Move]:
    return [
        Move(
            each["id"],
            each["uuid"],
            each["migration_type"],
            each["status"],
            each["source_compute"],
            each["dest_compute"],
        )
        for each in records
    ]


def seconds(text: str) -> float:
    return datetime.datetime.fromisoformat(text).timestamp()
