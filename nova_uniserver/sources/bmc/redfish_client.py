"""Gets Redfish resources from one BMC. No request goes to any other address."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib import parse

import requests

from nova_uniserver import clock
from nova_uniserver.conf.bmc import RedfishSettings
from nova_uniserver.sources.base import SourceError
from nova_uniserver.sources.bmc import log

#: For all answers of one connection together.
MAX_BYTES, MAX_REQUESTS = 16 * 2**20, 1024
_SOCKET_TIMEOUT = 20.0

Resource = Mapping[str, Any]


class Connection:
    """Gets resources from the configured address, within the limits of one call."""

    def __init__(
        self, session: requests.Session, settings: RedfishSettings, timeout: float
    ) -> None:
        self._session, self._url, self._timeout = session, settings.url, timeout
        self._login_place = settings.login_place
        self._deadline = clock.monotonic() + timeout
        self._bytes = self._requests = 0

    def get(self, link: str) -> Resource:
        while True:
            url = self._resolve(link)
            self._requests += 1
            self._check_limits()
            with self._session.get(
                url, timeout=_SOCKET_TIMEOUT, stream=True, allow_redirects=False
            ) as response:
                if not response.is_redirect:
                    return self._decode(response)
                link = response.headers["location"]

    def _resolve(self, link: str) -> str:
        ours = parse.urlsplit(self._url)
        theirs = parse.urlsplit(parse.urljoin(self._url, link))
        first, second = ((u.scheme, u.hostname, u.port or 443) for u in (ours, theirs))
        if first != second:
            raise SourceError("Redfish links to another address than its own")
        return ours._replace(path=theirs.path, query=theirs.query).geturl()

    def _decode(self, response: requests.Response) -> Resource:
        path = parse.urlsplit(response.url).path[:200]
        answer = f"Redfish answers {response.status_code} for {path}"
        if response.status_code in (401, 403):
            raise log.Refused(f"{answer}; check the login in {self._login_place}")
        if response.status_code != 200:
            raise SourceError(answer)
        body = bytearray()
        for chunk in response.iter_content(2**14):
            body += chunk
            self._bytes += len(chunk)
            self._check_limits()
        with contextlib.suppress(ValueError, RecursionError):
            resource = json.loads(body.decode("utf-8-sig", errors="replace"))
            if isinstance(resource, dict):
                return resource
        raise SourceError(f"Redfish: {path} is cut short, or is no JSON object")

    def _check_limits(self) -> None:
        if self._bytes > MAX_BYTES:
            raise SourceError(f"Redfish sends over {MAX_BYTES >> 20} MiB")
        if self._requests > MAX_REQUESTS:
            raise SourceError(f"Redfish needs over {MAX_REQUESTS} requests")
        if clock.monotonic() > self._deadline:
            raise SourceError(f"Redfish: no full answer within {self._timeout:g} s")


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Keep requests from reading a redirect's body, which it does without limit."""


@contextlib.contextmanager
def connect(settings: RedfishSettings, timeout: float) -> Iterator[Connection]:
    """Yield a connection for this many seconds. Each fault is a SourceError."""
    with _Session() as session:
        # A proxy in the service's environment is meant for the cloud's APIs.
        session.trust_env = False
        session.verify = settings.verify
        session.auth = requests.auth.HTTPBasicAuth(
            settings.username.encode(), settings.password.encode()
        )
        session.headers.update({"Accept": "application/json", "OData-Version": "4.0"})
        try:
            yield Connection(session, settings, timeout)
        except requests.exceptions.SSLError as error:
            raise SourceError(
                f"Redfish: TLS fails; check {settings.tls_place}: {_cause(error)}"
            ) from None
        except (OSError, ValueError) as error:
            raise SourceError(f"Redfish cannot be read: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    """Return the first cause. Later ones name objects' addresses, which vary."""
    while error.__context__:
        error = error.__context__
    return str(error)[:200]


def link_in(reference: object, name: str = "@odata.id") -> str:
    link = reference.get(name) if isinstance(reference, Mapping) else None
    return link if isinstance(link, str) else ""
