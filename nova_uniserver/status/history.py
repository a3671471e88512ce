"""Turns Nova's records of a server's migrations into what the policies take."""

from collections.abc import Iterable, Mapping
from typing import Any

from nova_uniserver.policy.migrations import Migration


def moves(records: Iterable[Mapping[str, Any]]) -> list[Migration]:
    return [
        Migration(
            each["id"],
            each["uuid"],
            each["migration_type"],
            each["status"],
            each["source_compute"],
            each["dest_compute"],
        )
        for each in records
    ]
