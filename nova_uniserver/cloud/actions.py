"""Reads a server's list of actions, as the API or Nova's own objects give it."""

from collections.abc import Iterable, Mapping
from typing import Any

from nova_uniserver.cloud import times
from nova_uniserver.policy.recovery import restore
from nova_uniserver.policy.recovery.restore import Requester, ServerAction


def read(records: Iterable[Mapping[str, Any]], our_user: str) -> list[ServerAction]:
    """Return the requests among these records. Both are newest first."""
    who = {our_user: Requester.US, None: Requester.NOVA}
    return restore.without_entries(
        [
            ServerAction(
                each["action"],
                who.get(each["user_id"], Requester.SOMEONE),
                times.seconds(each["start_time"]),
                failed=bool(each["message"]),
            )
            for each in records
        ]
    )
