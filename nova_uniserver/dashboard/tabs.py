"""The tabs of a host's page. Each but the first is read only when it is opened."""

from typing import Any

from horizon import tabs

from nova_uniserver.dashboard import cells, connection, servers, tables
from nova_uniserver.dashboard.hosts import HostRow
from nova_uniserver.status import incidents, parts
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.overview import FleetOverview
from nova_uniserver.status.plans import HostPlanner


class _HostTab(tabs.Tab):
    template_name = "admin/uniserver/_tab.html"
    preload = False

    def get_context_data(self, request: Any) -> dict[str, Any]:
        given = self.tab_group.kwargs
        try:
            return self.read(given["overview"], given["row"].host)
        except connection.ERRORS as error:
            return {"error": connection.explanation(error)}

    def read(self, overview: FleetOverview, host: HostOverview) -> dict[str, Any]:
        raise NotImplementedError


class Details(_HostTab):
    name, slug, preload = "Overview", "overview", True
    template_name = "admin/uniserver/_host_details.html"

    def read(self, overview: FleetOverview, host: HostOverview) -> dict[str, Any]:
        row = self.tab_group.kwargs["row"]
        sections = {"Health": _health(row), "Service": _service(row)}
        return {
            "sections": {
                title: {name: value for name, value in facts.items() if value}
                for title, facts in sections.items()
            },
            "table": tables.Parts(self.request, parts.of_host(host)),
        }


class Servers(_HostTab):
    name, slug = "Servers", "servers"

    def read(self, overview: FleetOverview, host: HostOverview) -> dict[str, Any]:
        return {
            "table": tables.Residents(self.request, servers.on_host(overview, host))
        }


class Plan(_HostTab):
    name, slug = "What-If Plan", "plan"

    def read(self, overview: FleetOverview, host: HostOverview) -> dict[str, Any]:
        rows = HostPlanner(overview.api, overview.hosts, overview.options).rows(host)
        note = "What would become of each server if the host died now."
        return {"table": tables.Plan(self.request, rows), "note": note}


class Incidents(_HostTab):
    name, slug = "Incidents", "incidents"

    def read(self, overview: FleetOverview, host: HostOverview) -> dict[str, Any]:
        found = incidents.incidents(overview.api, host.name)
        return {"table": tables.Incidents(self.request, found)}


class HostTabs(tabs.TabGroup):
    slug = "host"
    tabs = (Details, Servers, Plan, Incidents)


def _health(row: HostRow) -> dict[str, Any]:
    host, published, (reason, since) = row.host, row.host.summary, row.cause
    facts = {
        "Status": cells.status_label(row.status),
        "Reason": cells.sentence(reason),
        "Since": cells.moment(since),
    }
    if not published:
        return facts
    state = cells.words(host.status.state.value)
    if published.reason and published.reason != reason:
        state += f": {published.reason}"
    return facts | {
        "State" if host.alive else "Last State": state != row.status.name and state,
        "Failing Part": published.part,
        "Drill Ends": cells.moment(published.drill_ends),
        "Margins": cells.words(host.status.margins.value),
        "Storage": host.storage,
        "Dry Run": host.status.dry_run and "Yes",
    }


def _service(row: HostRow) -> dict[str, Any]:
    host, service, pause, mark = (
        row.host,
        row.host.service,
        row.pause,
        row.host.maintenance,
    )
    life = "Forced down" if service.forced_down else "Up" if service.up else "Down"
    return {
        "Compute Service": life,
        "Disabled": service.disabled and (service.disabled_reason or "Yes"),
        "Availability Zone": service.zone,
        "Rack": host.rack,
        "Quarantined Until": cells.moment(host.quarantined_until),
        "Paused": pause
        and cells.order("Until", pause.until, pause.author, pause.reason),
        "Maintenance": mark
        and cells.order("Since", mark.since, mark.author, mark.reason),
    }
