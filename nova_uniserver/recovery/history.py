"""Turns Nova's records of a server into what the policies take."""

import datetime
from collections.abc import Iterable, Mapping
from typing import Any

from nova_uniserver.cloud.actions import read as actions
from nova_uniserver.policy.evacuation import Move

__all__ = ["actions", "moves", "seconds"]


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
