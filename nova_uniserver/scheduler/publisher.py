"""Publishes a scheduler's options in the recovery service's aggregate.

It uses the API database, and so needs neither Keystone nor the compute API. It never
creates the aggregate: a scheduler that outlives an uninstall marks nothing again.
"""

from collections.abc import Iterable
from typing import Any

from nova import context as nova_context
from nova import objects
from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud.marks import aggregate, published_settings
from nova_uniserver.cloud.marks.published_settings import SCHEDULER, Publication
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.outage import Outage

#: Seconds between two calls of publish().
INTERVAL = 60
_LOGIN = aggregate.key_of(aggregate.Login, aggregate.FLEET)


class SettingsPublisher:
    def __init__(self, executor: Executor, options: cfg.ConfigOpts, host: str) -> None:
        self._host, self._executor = host, executor
        self._values = conf.shared.values(options, conf.shared.SCHEDULER)
        self._outage = Outage(executor.who, "publish its options", reason="publish")

    def publish(self) -> None:
        """Write this scheduler's record, unless it is up to date. It never raises."""
        try:
            self._executor.write(self._write)
        except Exception as error:
            self._outage.failed(error)
        else:
            self._outage.worked()

    def aggregates_changed(self, aggregates: Iterable[Any]) -> None:
        """Publish at once if one of these is ours and lacks this scheduler's record."""
        known = (each for each in aggregates if each.obj_attr_is_set("metadata"))
        if any(_LOGIN in (a.metadata or {}) and self._changes(a) for a in known):
            self.publish()

    def _write(self) -> None:
        admin = nova_context.get_admin_context()
        if found := objects.AggregateList.get_by_metadata_key(admin, _LOGIN):
            # That list shows only the key that was asked for.
            ours = objects.Aggregate.get_by_id(admin, max(a.id for a in found))
            if changes := self._changes(ours):
                ours.update_metadata(changes)

    def _changes(self, ours: Any) -> dict[str, str | None]:
        own = Publication(SCHEDULER, self._host, int(clock.now()), self._values)
        return published_settings.changes(ours.metadata, own)
