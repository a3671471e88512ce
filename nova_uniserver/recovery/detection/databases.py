"""Reads the heartbeats from the cells' databases, where Nova's API is too slow."""

from collections.abc import Sequence
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.service import Service
from nova_uniserver.conf import fencing
from nova_uniserver.exception import BadInput, Unreachable
from nova_uniserver.policy.names import some
from nova_uniserver.recovery import WHO
from nova_uniserver.reporting.outage import Outage

_OPTION = f"[{fencing.GROUP}] heartbeat_database"
# Seconds between two comparisons with the API, and for a database's answer.
_COMPARE_INTERVAL, _TIMEOUT = 600.0, "10"
# Seconds for which a database that has failed is left out, since each try may be slow.
_RETRY = 60.0


class Databases:
    def __init__(self, urls: Sequence[str], api: ComputeApi) -> None:
        self._api = api
        try:
            import sqlalchemy as sql
        except ImportError:
            raise BadInput(f"{_OPTION}: needs the package SQLAlchemy") from None
        self._engines = [_engine(url, number) for number, url in enumerate(urls, 1)]
        job = "watch the hosts in the database"
        self._outages = {
            each: Outage(WHO, f"{job} {each.url.database}", reason="cell_database")
            for each in self._engines
        }
        self._not_before: dict[Any, float] = {}
        names = ("uuid", "host", "binary", "disabled", "disabled_reason", "forced_down")
        self._query = (
            sql.select(*map(sql.column, names), sql.column("updated_at", sql.DateTime))
            .select_from(sql.table("services"))
            # The APIs have rows too, but no topic and no heartbeat.
            .where(sql.column("deleted") == 0, sql.column("topic").is_not(None))
        )

    def services(self) -> list[Service]:
        """Return the services of the cells that answer, and raise if none does."""
        now, failures = clock.monotonic(), {}
        due = [each for each in self._engines if self._not_before.get(each, 0) <= now]
        found: list[Service] = []
        for each in due:
            try:
                found += [_service(*row) for row in self._rows(each)]
            except Unreachable as error:
                failures[each] = error
            else:
                self._outages[each].worked()
        if len(failures) == len(due):
            self._not_before.clear()
            raise failures[due[0]]
        for each, failure in failures.items():
            self._outages[each].failed(failure)
            self._not_before[each] = now + _RETRY
        return found

    def compare(self) -> float:
        """Raise if a cell has been left out. Return the seconds to the next check."""
        listed = self._api.services()
        known = {row.uuid for each in self._engines for row in self._rows(each)}
        if missing := sorted({each.host for each in listed if each.id not in known}):
            raise Unreachable(f"{_OPTION} lacks the database of {some(missing)}")
        return _COMPARE_INTERVAL

    def _rows(self, engine: Any) -> list[Any]:
        try:
            with engine.connect() as connection:
                return list(connection.execute(self._query))
        except Exception as error:
            cause = getattr(error, "orig", error)
            raise Unreachable(f"the database {engine.url.database}: {cause}") from None


def _engine(text: str, number: int) -> Any:
    import sqlalchemy as sql

    place = f"{_OPTION}: URL {number}"
    # The rest of its password would pass for a host, and be shown in errors.
    if text.count("@") > 1:
        raise BadInput(f"{place} has more than one @; in a password, write %40")
    try:
        url = sql.make_url(text)
        if url.get_driver_name() == "pymysql":
            url = url.set(query={"read_timeout": _TIMEOUT, **url.query})
        return sql.create_engine(url, pool_pre_ping=True)
    except Exception as error:
        # Its text may hold the URL.
        cause = error if isinstance(error, ImportError) else type(error).__name__
        raise BadInput(f"{place} cannot be used: {cause}") from None


def _service(
    uuid: str,
    host: str,
    binary: str,
    disabled: Any,
    reason: str | None,
    forced_down: Any,
    updated: Any,
) -> Service:
    """Return a row as the API shows it, but always up: the watch judges that."""
    stamp = updated.isoformat(timespec="microseconds") if updated else None
    flags = bool(disabled), bool(forced_down)
    return Service(uuid, host, binary, stamp, True, *flags, disabled_reason=reason)
