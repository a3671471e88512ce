"""Reads a server's list of actions, as the API or Nova's own objects give it."""

from collections.abc import Iterable, Mapping
from typing import Any

from nova_uniserver.cloud import times
from nova_uniserver.policy import aftercare
from nova_uniserver.policy.aftercare import Action, By


def read(records: Iterable[Mapping[str, Any]], our_user: str) -> list[Action]:
    """Return the requests among these records. Both are newest first."""
    who = {our_user: By.US, None: By.NOVA}
    return aftercare.without_entries(
        [
            Action(
                each["action"],
                who.get(each["user_id"], By.SOMEONE),
                times.seconds(each["start_time"]),
                failed=bool(each["message"]),
            )
            for each in records
        ]
    )
