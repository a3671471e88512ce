"""Reads a server's list of actions, as the API or Nova's own objects give it."""

import datetime
from collections.abc import Iterable, Mapping
from typing import Any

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
                _seconds(each["start_time"]),
                failed=bool(each["message"]),
            )
            for each in records
        ]
    )


def _seconds(moment: str | datetime.datetime) -> float:
    if isinstance(moment, str):
        moment = datetime.datetime.fromisoformat(moment + "Z")
    return moment.timestamp()
