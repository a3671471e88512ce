"""Calls an OpenStack API at a stated microversion."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from keystoneauth1 import exceptions

from nova_uniserver.compat import libraries
from nova_uniserver.compat.ocata.compute_api import Send
from nova_uniserver.conf.auth import Access
from nova_uniserver.exception import Refused, Unreachable

# A plain 500 may be about one server, and must not hold up the others.
_OUTAGES = (
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class Api:
    def __init__(
        self, access: Access, service: str, endpoint: str | None, version: str
    ) -> None:
        self.access, self._service = access, service
        self._endpoint, self._version = endpoint, version
        self._user: str | None = None
        self._translator: Send | None = None
        #: Whether it is known if the API has our microversion.
        self.has_answered = False
        #: Sends each call. A caller may wrap it, to see or change the answers.
        self.route: Send = self._direct

    def user(self) -> str:
        """Return the ID of the user under whom Nova records our requests."""
        if self._user is None:
            with reaching("Keystone"):
                self._user = self.access.session.get_user_id()
        return self._user or ""

    def user_name(self) -> str:
        """Return the name of the user, or the ID if the login does not tell it."""
        user, session = self.user(), self.access.session
        auth: Any = session.auth
        with contextlib.suppress(AttributeError, KeyError):
            return str(auth.get_access(session).username or user)
        return user

    def project(self) -> str:
        self.user()
        return self.access.session.get_project_id() or ""

    def call(self, method: str, path: str, body: Any = None) -> Any:
        """Send a request, and return the answer's JSON if it has any."""
        return self.route(method, path, body)

    def translator(self) -> Send | None:
        """Return what translates calls for an API that lacks our microversion."""
        return None

    def timeout(self, method: str, path: str) -> float | None:
        """Return the seconds for which to await the answer to this call."""
        seconds: float | None = self.access.session.timeout
        return seconds

    def _direct(self, method: str, path: str, body: Any = None) -> Any:
        if self._translator is None:
            try:
                answer = self.send(self._version, method, path, body)
            except Refused as error:
                too_old = error.status == HTTPStatus.NOT_ACCEPTABLE
                if not (translator := self.translator() if too_old else None):
                    raise
                self._translator, self.has_answered = translator, True
            else:
                self.has_answered = True
                return answer
        return self._translator(method, path, body)

    def send(
        self,
        version: str,
        method: str,
        path: str,
        body: Any = None,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Send one request at this microversion, without any translation."""
        access, headers = self.access, {"Accept": "application/json"}
        if request_id:
            headers["X-OpenStack-Request-ID"] = request_id
        if version:
            headers["OpenStack-API-Version"] = f"{self._service} {version}"
        with reaching(f"the {self._service} API or Keystone"):
            response = access.session.request(
                path,
                method,
                json=body,
                headers=headers,
                endpoint_override=self._endpoint,
                endpoint_filter=endpoint_filter(access, self._service),
                raise_exc=False,
                timeout=timeout or self.timeout(method, path),
            )
        status = response.status_code
        if status < HTTPStatus.BAD_REQUEST:
            return response.json() if response.content else None
        refusal = Refused(status, _message(response))
        if status in _OUTAGES:
            raise Unreachable(f"the {self._service} API: {refusal}")
        raise refusal


class PlainApi(Api):
    """An API without microversions. Its endpoint may end in its version, or not."""

    def __init__(
        self, access: Access, service: str, endpoint: str | None, prefix: str
    ) -> None:
        super().__init__(access, service, endpoint, "")
        self._prefix = prefix

    def call(self, method: str, path: str, body: Any = None) -> Any:
        url = self.url() or ""
        prefix = "" if url.rstrip("/").endswith(self._prefix) else self._prefix
        return super().call(method, prefix + path, body)

    def url(self) -> str | None:
        """Return the API's endpoint, or None if the cloud has none."""
        if self._endpoint is None:
            with reaching("Keystone"), contextlib.suppress(exceptions.EndpointNotFound):
                wanted = endpoint_filter(self.access, self._service)
                self._endpoint = self.access.session.get_endpoint(**wanted)
        return self._endpoint


def endpoint_filter(access: Access, service: str) -> dict[str, Any]:
    """Return the terms by which keystoneauth finds the service in the catalog."""
    region = access.region
    interface = libraries.interfaces(access.session, service, region, access.interface)
    return {"service_type": service, "interface": interface, "region_name": region}


@contextlib.contextmanager
def reaching(what: str) -> Iterator[None]:
    """Turn each error of keystoneauth into Unreachable, which names this service."""
    try:
        yield
    except exceptions.ClientException as error:
        raise Unreachable(f"{what}: {error}") from error


@contextlib.contextmanager
def suppress_refusal(*statuses: int) -> Iterator[None]:
    """End the block quietly if an API refuses a request with one of these statuses."""
    try:
        yield
    except Refused as error:
        if error.status not in statuses:
            raise


def _message(response: Any) -> str:
    """Return the message in an error from Nova, from placement or from a proxy."""
    try:
        (fault,) = response.json().values()
        return str(fault[0]["detail"] if isinstance(fault, list) else fault["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return str(response.reason)
