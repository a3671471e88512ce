"""Tells the scheduler which user our services log in as, even without Keystone."""

import contextlib

from nova import context as nova_context
from nova import objects

from nova_uniserver import clock
from nova_uniserver.cloud import codec
from nova_uniserver.cloud.api import Api
from nova_uniserver.cloud.marks import aggregate
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting.outage import Outage

# Seconds between two tries to log in, each of which may hang until its timeout.
_RETRY_INTERVAL = 30.0


class Identity:
    def __init__(self, api: Api) -> None:
        self._api, self._not_before = api, 0.0
        self._outage = Outage("The scheduler", "log in", reason="login")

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
            users.add(
                codec.decode(aggregate.Login, codec.parse(each.metadata[key])).user
            )
    return users
