"""The panel's pages."""

import collections
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from django import http, shortcuts
from django.core.paginator import Paginator
from horizon import forms, views
from horizon.utils import functions
from horizon.utils.http import is_ajax

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import FLEET
from nova_uniserver.dashboard import cells, connection, hosts, servers, tables, tabs
from nova_uniserver.exception import BadInput
from nova_uniserver.status import incidents, parts, pauses, summary
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.servers import ServerStatus

Context = dict[str, Any]

_SECTIONS = {
    "index": "Overview",
    "hosts": "Hosts",
    "servers": "Servers",
    "parts": "Parts",
    "incidents": "Incidents",
}
# Up to this many hosts, the map shows their names.
_NAMED = 48
# With more hosts in trouble, counting their servers would hold the overview up.
_COUNTED = 10


class Page(views.HorizonTemplateView):
    """Shows what read() returns, or else why the cloud could not be read."""

    template_name = "admin/uniserver/list.html"
    page_title = "Host Health"
    #: Its key in _SECTIONS. A page of one host or incident has none.
    section: str | None = None

    def get(self, request: Any, **names: str) -> Any:
        query = request.GET.copy()
        if query.pop("refresh", None):
            connection.clear_cache(request)
            return shortcuts.redirect(f"{request.path}?{query.urlencode()}")
        query["refresh"], self._read_at = "1", clock.now()
        context: Context = {"refresh": query.urlencode(), "view": self}
        context["sections"] = [
            (cells.url(page), title, page == self.section)
            for page, title in _SECTIONS.items()
        ]
        if self.section and self.section != "index":
            # The title ends the breadcrumbs, which have the panel's name already.
            context |= {
                "heading": self.page_title,
                "page_title": _SECTIONS[self.section],
            }
        try:
            context |= self.read(**names)
        except connection.ERRORS as error:
            return self._failure(context, error)
        context["read_at"] = cells.moment(self._read_at)
        return self.render_to_response(context)

    def read(self, **names: str) -> Context:
        raise NotImplementedError

    def overview(self) -> FleetOverview:
        """Read the fleet, which every page warns about if it is not protected."""
        found, self._read_at = connection.overview(self.request)
        self.recovery = summary.recovery_status(found.marks)
        pause = next((p for p in pauses.in_force(found.marks) if p.host == FLEET), None)
        self.pause = pause and cells.order(
            "until", pause.until, pause.author, pause.reason
        )
        return found

    def paged(self, kind: type[tables.Table], rows: Sequence[Any]) -> Context:
        size = functions.get_page_size(self.request)
        page = Paginator(rows, size).get_page(self.request.GET.get("page"))
        table = kind(self.request, page)
        table.link_pages(
            "page",
            page.number - 1 if page.has_previous() else None,
            page.number + 1 if page.has_next() else None,
        )
        return {"table": table, "page": page}

    def _failure(self, context: Context, error: Exception) -> Any:
        unknown = isinstance(error, BadInput)
        text = cells.sentence(str(error)) if unknown else connection.explanation(error)
        context["error"] = text
        if is_ajax(self.request):
            # Horizon puts a tab into the page only if the request has succeeded.
            return shortcuts.render(self.request, "admin/uniserver/_tab.html", context)
        self.template_name = "admin/uniserver/base.html"
        response = self.render_to_response(context)
        response.status_code = (
            HTTPStatus.NOT_FOUND if unknown else HTTPStatus.SERVICE_UNAVAILABLE
        )
        return response


class Overview(Page):
    template_name, section = "admin/uniserver/overview.html", "index"

    def read(self, **_: str) -> Context:
        overview = self.overview()
        rows = hosts.rows(overview, overview.hosts.values())
        counts = collections.Counter(each.status for each in rows)
        counted = len(overview.troubled) <= _COUNTED
        attention = [each for each in rows if each.needs_attention]
        listed = self.paged(tables.Hosts, attention)
        listed["table"].empty_message = "No host needs attention."
        return listed | {
            "hosts": len(rows),
            "attention": len(attention),
            "summary": counted and summary.read(overview, plans=False),
            "counts": list(counts.items()),
            "named": len(rows) <= _NAMED,
            "racks": [
                (rack.name, cells.moment(rack.quarantined_until), rack.hosts)
                for rack in hosts.racks(rows)
            ],
        }


class Hosts(Page):
    section = "hosts"

    def read(self, **_: str) -> Context:
        overview, query = self.overview(), self.request.GET
        rows = hosts.rows(overview, overview.hosts.values())
        found = hosts.matching(rows, query.get("q", ""), query.get("status", ""))
        return self.paged(tables.Hosts, found) | {
            "search": "Host or rack",
            "statuses": [(each.slug, each.name) for each in hosts.STATUSES],
        }


class Servers(Page):
    section = "servers"

    def read(self, **_: str) -> Context:
        query, size = self.request.GET, functions.get_page_size(self.request)
        status, first = query.get("status", ""), query.get("from", "")
        rows, following, unread = servers.page(self.overview(), status, first, size)
        table = tables.Servers(self.request, rows)
        table.link_pages("from", None, following)
        if not (status or first or following):
            table.empty_message = "No server is stranded, waiting, moving or evicted."
        return {
            "table": table,
            "following": following,
            "unread": unread,
            "statuses": [(each.value, cells.words(each)) for each in ServerStatus],
        }


class Parts(Page):
    section = "parts"

    def read(self, **_: str) -> Context:
        return self.paged(tables.Parts, parts.of_hosts(self.overview().hosts.values()))


class Incidents(Page):
    section = "incidents"

    def read(self, **_: str) -> Context:
        found = incidents.incidents(connection.connect(self.request))
        return self.paged(tables.Incidents, found)


class Incident(Page):
    template_name = "admin/uniserver/incident.html"

    def read(self, **names: str) -> Context:
        request = self.request
        found = incidents.incident(connection.connect(request), names["incident"])
        facts = {
            "Host": cells.host_link(found.host),
            "Failure": tables.failure(found),
            "Status": cells.label(found.status),
            "Failing Part": found.part,
            "Began": cells.moment(found.began),
            "Last Server Back": cells.moment(found.recovered),
            "Ended": cells.moment(found.ended),
        }
        return {
            "page_title": f"Incident {found.id}",
            "custom_breadcrumb": [("Incidents", cells.url("incidents"))],
            "facts": {name: value for name, value in facts.items() if value},
            "truncated": found.truncated,
            "tables": [
                tables.Timeline(request, found.timeline),
                tables.ServerDowntimes(request, found.servers),
                tables.ProjectDowntimes(request, found.projects),
            ],
        }


class Host(Page):
    template_name = "admin/uniserver/host.html"

    def read(self, **names: str) -> Context:
        overview, name = self.overview(), names["host"]
        if name not in overview.hosts:
            raise BadInput(f"no compute service has the host {name!r}")
        (row,) = hosts.rows(overview, [overview.hosts[name]])
        return {
            "page_title": name,
            "custom_breadcrumb": [("Hosts", cells.url("hosts"))],
            "actions": tables.Hosts(self.request, [row]).render_row_actions(row),
            "tab_group": tabs.HostTabs(self.request, overview=overview, row=row),
        }

    def render_to_response(self, context: Context) -> Any:
        group = context.get("tab_group")
        if group and group.selected and is_ajax(self.request):
            return http.HttpResponse(group.selected.render())
        return super().render_to_response(context)


class Action(forms.ModalFormView):
    """Shows a form for the host in the URL, or for the fleet if that names none."""

    template_name = "admin/uniserver/action.html"

    def get_form_kwargs(self) -> Context:
        return {**super().get_form_kwargs(), "host": self.kwargs.get("host")}

    def get_success_url(self) -> str:
        host = self.kwargs.get("host")
        return cells.url("host", host) if host else cells.url("index")

    def get_cancel_url(self) -> str:
        return self.get_success_url()

    def get_context_data(self, **more: Any) -> Context:
        context: Context = super().get_context_data(**more)
        form = context["form"]
        return context | {
            "page_title": f"{form.verb}: {form.subject}",
            "submit_label": form.verb,
            "submit_url": self.request.get_full_path(),
        }
