"""Reads one Redfish log service. No request goes to any other address."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib import parse

import requests

from nova_uniserver import clock
from nova_uniserver.conf.bmc import GROUP, RedfishSettings
from nova_uniserver.sources.base import SourceError
from nova_uniserver.sources.bmc import log, log_entries
from nova_uniserver.sources.bmc.entries import Entry

#: For all answers of one call together.
MAX_BYTES, MAX_REQUESTS = 16 * 2**20, 1024
_SOCKET_TIMEOUT = 20.0

_Resource = Mapping[str, Any]


class RedfishLog:
    def __init__(self, settings: RedfishSettings) -> None:
        self._settings = settings
        self.identity = parse.urlsplit(settings.url).path

    def status(self) -> log.Status:
        """Return the status. The first page changes as a log grows or wraps."""
        with _connect(self._settings, log.STATUS_TIMEOUT) as bmc:
            service = bmc.get(self._settings.url)
            page = bmc.get(_entries_link(service))
        if service.get("ServiceEnabled") is False:
            raise SourceError("the Redfish log service is disabled; enable it")
        size, room = page.get("Members@odata.count"), service.get("MaxNumberOfRecords")
        counted = isinstance(size, int)
        size = size if isinstance(size, int) else len(log_entries.members(page))
        wraps = service.get("OverWritePolicy") == "WrapsWhenFull"
        full = isinstance(room, int) and 0 < room <= size and not wraps
        # Without a count, a later page can grow unseen.
        unseen = object() if not counted and _next_link(page) else None
        return log.Status((hash(json.dumps(page)), unseen), size, full)

    def entries(self, status: log.Status) -> Sequence[Entry]:
        if status.size > log.MAX_ENTRIES:
            raise log.TooLong
        found: dict[str, _Resource] = {}
        with _connect(self._settings, log.LIST_TIMEOUT) as bmc:
            link = _entries_link(bmc.get(self._settings.url))
            while link:
                page = bmc.get(link)
                if not isinstance(page.get("Members", page.get("Items")), list):
                    raise SourceError("Redfish: the log's entries have no Members")
                for member in log_entries.members(page):
                    linked = not log_entries.has_content(member) and _link(member)
                    entry = bmc.get(linked) if linked else member
                    # A new entry pushes one that was read onto the next page.
                    found[json.dumps(entry)] = entry
                if len(found) > log.MAX_ENTRIES:
                    raise log.TooLong
                size, link = page.get("Members@odata.count"), _next_link(page)
                if isinstance(size, int) and len(found) >= max(size, status.size) > 0:
                    # Some BMCs link to a page beyond the last, or count only one page.
                    link = "" if size > len(log_entries.members(page)) else link
        if len(found) < status.size and len(found) < (size := self.status().size):
            raise SourceError(f"Redfish gives {len(found)} of {size} entries")
        return log_entries.parse(list(found.values()))


class _Connection:
    """Gets resources from the configured address, within the limits of one call."""

    def __init__(self, session: requests.Session, url: str, timeout: float) -> None:
        self._session, self._url, self._timeout = session, url, timeout
        self._deadline = clock.monotonic() + timeout
        self._bytes = self._requests = 0

    def get(self, link: str) -> _Resource:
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
            raise SourceError("Redfish links to another address than redfish_url's")
        return ours._replace(path=theirs.path, query=theirs.query).geturl()

    def _decode(self, response: requests.Response) -> _Resource:
        path = parse.urlsplit(response.url).path[:200]
        answer = f"Redfish answers {response.status_code} for {path}"
        if response.status_code in (401, 403):
            raise log.Refused(f"{answer}; check the login in [{GROUP}]")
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
def _connect(settings: RedfishSettings, timeout: float) -> Iterator[_Connection]:
    with _Session() as session:
        # A proxy in the service's environment is meant for the cloud's APIs.
        session.trust_env = False
        session.verify = settings.verify
        session.auth = requests.auth.HTTPBasicAuth(
            settings.username.encode(), settings.password.encode()
        )
        session.headers.update({"Accept": "application/json", "OData-Version": "4.0"})
        try:
            yield _Connection(session, settings.url, timeout)
        except requests.exceptions.SSLError as error:
            raise SourceError(
                f"Redfish: TLS fails; check [{GROUP}] redfish_cafile: {_cause(error)}"
            ) from None
        except (OSError, ValueError) as error:
            raise SourceError(f"Redfish cannot be read: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    """Return the first cause. Later ones name objects' addresses, which vary."""
    while error.__context__:
        error = error.__context__
    return str(error)[:200]


def _link(reference: object, name: str = "@odata.id") -> str:
    link = reference.get(name) if isinstance(reference, Mapping) else None
    return link if isinstance(link, str) else ""


def _next_link(page: _Resource) -> str:
    return _link(page, "Members@odata.nextLink") or _link(page, "@odata.nextLink")


def _entries_link(service: _Resource) -> str:
    if link := _link(service.get("Entries")):
        return link
    raise SourceError(f"[{GROUP}] redfish_url is no log service: it has no Entries")
