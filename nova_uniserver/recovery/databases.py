"""Reads the heartbeats from the cells' databases, where Nova's API is too slow.

A fence still asks the API first, so a database that lags cannot cause one.
"""

from collections.abc import Sequence
from typing import Any

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.service import Service
from nova_uniserver.conf import fencing
from nova_uniserver.exception import BadInput, Unreachable
from nova_uniserver.reporting.text import some

_OPTION = f"[{fencing.GROUP}] heartbeat_database"


class Databases:
    def __init__(self, urls: Sequence[str], api: ComputeApi) -> None:
        self._api, self._complete = api, False
        try:
            import sqlalchemy as sql

            self._engines = [sql.create_engine(url, pool_pre_ping=True) for url in urls]
        except Exception as error:
            # Its text may hold the URL, and with it a password.
            cause = error if isinstance(error, ImportError) else type(error).__name__
            raise BadInput(f"{_OPTION}: cannot be used: {cause}") from None
        names = ("uuid", "host", "binary", "disabled", "forced_down")
        self._query = (
            sql.select(*map(sql.column, names), sql.column("updated_at", sql.DateTime))
            .select_from(sql.table("services"))
            # The APIs have rows too, but no topic and no heartbeat.
            .where(sql.column("deleted") == 0, sql.column("topic").is_not(None))
        )

    def services(self) -> list[Service]:
        """They must match the API's list once, lest a cell has been left out."""
        listed = [] if self._complete else self._api.services()
        found = [
            _service(*row) for engine in self._engines for row in self._rows(engine)
        ]
        known = {each.id for each in found}
        if missing := sorted({each.host for each in listed if each.id not in known}):
            raise Unreachable(f"{_OPTION} lacks the database of {some(missing)}")
        self._complete = True
        return found

    def _rows(self, engine: Any) -> list[Any]:
        try:
            with engine.connect() as connection:
                return list(connection.execute(self._query))
        except Exception as error:
            cause = getattr(error, "orig", error)
            raise Unreachable(f"the database {engine.url.database}: {cause}") from None


def _service(
    uuid: str, host: str, binary: str, disabled: Any, forced_down: Any, updated: Any
) -> Service:
    """With the stamp as the API writes it. The watch has its own idea of who is up."""
    stamp = updated.isoformat(timespec="microseconds") if updated else None
    return Service(uuid, host, binary, stamp, True, bool(disabled), bool(forced_down))
