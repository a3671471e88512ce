"""Reads one Redfish log service."""

import json
from collections.abc import Sequence
from urllib import parse

from nova_uniserver.conf.bmc import GROUP, RedfishSettings
from nova_uniserver.sources.base import SourceError
from nova_uniserver.sources.bmc import log, log_entries
from nova_uniserver.sources.bmc.entries import Entry
from nova_uniserver.sources.bmc.redfish_client import Resource, connect, link_in


class RedfishLog:
    def __init__(self, settings: RedfishSettings) -> None:
        self._settings = settings
        self.identity = parse.urlsplit(settings.url).path

    def status(self) -> log.Status:
        """Return the status. The first page changes as a log grows or wraps."""
        with connect(self._settings, log.STATUS_TIMEOUT) as bmc:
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
        found: dict[str, Resource] = {}
        with connect(self._settings, log.LIST_TIMEOUT) as bmc:
            link = _entries_link(bmc.get(self._settings.url))
            while link:
                page = bmc.get(link)
                if not isinstance(page.get("Members", page.get("Items")), list):
                    raise SourceError("Redfish: the log's entries have no Members")
                for member in log_entries.members(page):
                    linked = not log_entries.has_content(member) and link_in(member)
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


def _next_link(page: Resource) -> str:
    return link_in(page, "Members@odata.nextLink") or link_in(page, "@odata.nextLink")


def _entries_link(service: Resource) -> str:
    if link := link_in(service.get("Entries")):
        return link
    raise SourceError(f"[{GROUP}] redfish_url is no log service: it has no Entries")
