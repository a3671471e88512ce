"""The clients and settings that the parts of the scheduler share."""

import contextlib
from typing import Any

from nova import context as nova_context
from nova import objects
from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import codec, marks
from nova_uniserver.cloud.api import Api
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import aggregate
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compat import cells
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.outage import Outage

WHO = "The scheduler"
# Seconds between two tries to log in, each of which may hang until its timeout.
_RETRY_INTERVAL = 30.0


class Identity:
    """Knows which user our services log in as, even without Keystone."""

    def __init__(self, api: Api) -> None:
        self._api, self._not_before = api, 0.0
        self._outage = Outage(WHO, "log in", reason="login")

    def users(self) -> set[str]:
        """Return the IDs under which Nova records our requests, if any is known."""
        if clock.monotonic() >= self._not_before:
            try:
                user = self._api.user()
            except Unreachable as error:
                self._not_before = clock.monotonic() + _RETRY_INTERVAL
                self._outage.failed(error)
            else:
                self._outage.worked()
                return {user}
        return self._configured() | _recorded()

    def _configured(self) -> set[str]:
        methods = getattr(self._api.access.session.auth, "auth_methods", ())
        return {each.user_id for each in methods if getattr(each, "user_id", None)}


def _recorded() -> set[str]:
    """Return the user that the recovery service has left in its aggregate."""
    key, users = aggregate.key_of(aggregate.Login, aggregate.FLEET), set()
    admin = nova_context.get_admin_context()
    for each in objects.AggregateList.get_by_metadata_key(admin, key):
        with contextlib.suppress(codec.Unreadable):
            fields = codec.parse(each.metadata[key])
            users.add(codec.decode(aggregate.Login, fields).user)
    return users


class Dependencies:
    def __init__(self, nova: Any, executor: Executor, identity: Identity) -> None:
        #: Nova's scheduler manager, as compat has it.
        self.nova, self.executor, self.identity = nova, executor, identity
        options = conf.checked(cfg.CONF)
        # Both log in as our own user, never as the one who requests room.
        access = conf.auth.access(options)
        self.compute, self.placement = ComputeApi(access), PlacementApi(access)
        self.placement.route = nova.keeping_holds(self.placement.route, marks)
        self.priorities = conf.priority.settings(options)
        self.rule = conf.placement.settings(options)
        self.settings = conf.preemption.settings(options)

    @property
    def cells(self) -> dict[str, Any]:
        return cells.by_uuid(self.nova.host_manager)
