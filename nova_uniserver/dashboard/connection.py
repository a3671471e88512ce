"""Reads the cloud with the token and the catalog of Horizon's logged-in user."""

import contextlib
import hashlib
import json
import zlib
from typing import Any

from django.conf import settings
from django.core.cache import cache
from horizon import exceptions
from keystoneauth1 import plugin, session
from openstack_dashboard.api import base

from nova_uniserver import clock, conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.conf.auth import DEFAULT_TIMEOUT, Access
from nova_uniserver.exception import BadInput, Refused, Unreachable
from nova_uniserver.status.overview import FleetOverview

#: What reading the cloud, or giving it an order, can raise.
ERRORS = (BadInput, Refused, Unreachable)
#: Seconds. A list of hypervisors that took SLOW to read is used again for KEPT.
SLOW, KEPT = 2.0, 60


class _UserToken(plugin.BaseAuthPlugin):
    def __init__(self, request: Any) -> None:
        super().__init__()
        self._request = request

    def get_token(self, session: Any, **_: Any) -> str:
        return str(self._request.user.token.id)

    def get_user_id(self, session: Any, **_: Any) -> str:
        return str(self._request.user.id)

    def get_project_id(self, session: Any, **_: Any) -> str:
        return str(self._request.user.project_id)

    def get_endpoint(self, session: Any, **wanted: Any) -> str | None:
        with contextlib.suppress(exceptions.ServiceCatalogException):
            return str(base.url_for(self._request, wanted["service_type"]))
        return None


class _CachingApi(ComputeApi):
    """Keeps a slow list of hypervisors, for which Nova queries each host by itself."""

    def __init__(self, access: Access, key: str) -> None:
        super().__init__(access)
        self._key = key
        #: When the list was read, if it has come from the cache.
        self.cached_at: float | None = None

    def hypervisors(self) -> Any:
        if kept := cache.get(self._key):
            self.cached_at, views = json.loads(zlib.decompress(kept))
            return iter(views)
        began, views = clock.now(), list(super().hypervisors())
        if clock.now() - began >= SLOW:
            # memcached takes at most 1 MiB for a key, and may refuse with an error.
            with contextlib.suppress(Exception):
                kept = zlib.compress(json.dumps([began, views]).encode())
                cache.set(self._key, kept, KEPT)
        return iter(views)


def connect(request: Any) -> ComputeApi:
    """Return a client that uses no cache."""
    return ComputeApi(_access(request))


def overview(request: Any) -> tuple[FleetOverview, float]:
    """Return the fleet, and when the states that its hosts publish were read.

    Services and marks are always read afresh. No configuration file is read.
    """
    api, now = _CachingApi(_access(request), _key(request)), clock.now()
    found = FleetOverview(api, options=conf.load(strict=False))
    return found, api.cached_at or now


def clear_cache(request: Any) -> None:
    cache.delete(_key(request))


def explanation(error: Exception) -> str:
    """Return one of ERRORS as a sentence."""
    if isinstance(error, Unreachable):
        return f"The cloud does not answer, or does not accept your login: {error}"
    if isinstance(error, Refused):
        return f"The cloud has refused the request: {error}"
    return f"This is not possible: {error}"


def _access(request: Any) -> Access:
    verify = not settings.OPENSTACK_SSL_NO_VERIFY and (
        settings.OPENSTACK_SSL_CACERT or True
    )
    token = _UserToken(request)
    return Access(session.Session(token, verify=verify, timeout=DEFAULT_TIMEOUT))


def _key(request: Any) -> str:
    login = f"{request.user.token.id} {request.user.services_region}"
    return f"uniserver-hypervisors-{hashlib.sha256(login.encode()).hexdigest()}"
