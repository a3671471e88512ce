"""The panel's tables, and the buttons that open the forms of its actions."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from horizon import tables
from openstack_dashboard.api import keystone

from nova_uniserver.dashboard import cells
from nova_uniserver.dashboard.hosts import HostRow
from nova_uniserver.status.incidents import IncidentReport
from nova_uniserver.status.parts import PartRow


def _column(title: str, value: Callable[[Any], Any] | str, wrap: bool = False) -> Any:
    # Horizon sorts in the browser, which would sort only one page.
    classes = ["uniserver-text" if wrap else "uniserver-word"]
    return tables.Column(value, verbose_name=title, sortable=False, classes=classes)


class _ProjectColumn(tables.Column):
    def __init__(self, project: Callable[[Any], str]) -> None:
        super().__init__(project, verbose_name="Project", sortable=False)

    def get_raw_data(self, datum: Any) -> str:
        project = super().get_raw_data(datum)
        return str(self.table.project_names.get(project, project))


class Table(tables.DataTable):
    empty_message = "No items to display."

    def __init__(self, request: Any, rows: Iterable[Any]) -> None:
        super().__init__(request, data=list(rows), needs_form_wrapper=False)
        self._numbers = {id(row): number for number, row in enumerate(self.data)}
        self._previous = self._next = ""

    def link_pages(self, name: str, previous: object, following: object) -> None:
        """Link to the pages with these values of a parameter. None means no link."""

        def query(value: object) -> str:
            parameters = self.request.GET.copy()
            parameters[name] = str(value)
            return "" if value is None else str(parameters.urlencode())

        self._previous, self._next = query(previous), query(following)

    @functools.cached_property
    def project_names(self) -> Mapping[str, str]:
        # The IDs will do if Keystone does not list the projects.
        with contextlib.suppress(Exception):
            return {
                each.id: each.name for each in keystone.tenant_list(self.request)[0]
            }
        return {}

    def get_object_id(self, datum: Any) -> str:
        return str(self._numbers[id(datum)])

    def get_empty_message(self) -> str:
        return self.empty_message

    def has_prev_data(self) -> bool:
        return bool(self._previous)

    def has_more_data(self) -> bool:
        return bool(self._next)

    def get_prev_pagination_string(self) -> str:
        return self._previous

    def get_pagination_string(self) -> str:
        return self._next


class _HostAction(tables.LinkAction):
    classes = ("ajax-modal",)

    def get_link_url(self, datum: HostRow) -> str:
        return cells.url(self.name, datum.name)


class Recover(_HostAction):
    name, verbose_name, action_type = "recover", "Recover Host", "danger"

    def allowed(self, request: Any, datum: HostRow) -> bool:
        return not (datum.host.service.up or datum.host.fenced)


class StartMaintenance(_HostAction):
    name, verbose_name = "start_maintenance", "Start Maintenance"

    def allowed(self, request: Any, datum: HostRow) -> bool:
        return not datum.host.maintenance or datum.host.held_by_parking


class EndMaintenance(_HostAction):
    name, verbose_name = "end_maintenance", "End Maintenance"

    def allowed(self, request: Any, datum: HostRow) -> bool:
        return bool(datum.host.maintenance) and not datum.host.held_by_parking


class Pause(_HostAction):
    name, verbose_name = "pause", "Pause Host"


class Resume(_HostAction):
    name, verbose_name = "resume", "Resume Host"

    def allowed(self, request: Any, datum: HostRow) -> bool:
        return bool(datum.pause)


class Reset(_HostAction):
    name, verbose_name, action_type = "reset", "Reset Errors", "danger"

    def allowed(self, request: Any, datum: HostRow) -> bool:
        return bool(datum.host.summary and datum.host.service.up)


class Hosts(Table):
    empty_message = "No host matches."

    host = _column("Host", lambda row: cells.host_link(row.name))
    rack = _column("Rack", lambda row: row.host.rack)
    status = _column("Status", lambda row: cells.status_label(row.status))
    reason = _column("Reason", lambda row: cells.sentence(row.cause[0]), wrap=True)
    since = _column("Since", lambda row: cells.moment(row.cause[1]))
    pause = _column("Paused Until", lambda r: cells.moment(r.pause and r.pause.until))

    class Meta:
        name = "hosts"
        row_actions = (Resume, Recover, EndMaintenance, StartMaintenance, Pause, Reset)


class _Servers(Table):
    server = _column(
        "Server", lambda r: cells.server_link(r.server.id, r.server.name), True
    )
    project = _ProjectColumn(lambda row: row.server.project)
    priority = _column("Priority", "priority")


class Servers(_Servers):
    empty_message = "No server matches."

    host = _column("Host", lambda row: cells.host_link(row.server.host))
    status = _column("Status", lambda row: cells.label(row.status))
    reason = _column("Reason", lambda row: cells.sentence(row.reason), wrap=True)

    class Meta:
        name = "servers"


class Residents(_Servers):
    empty_message = "The host has no servers."

    state = _column("State", lambda row: cells.words(row.server.state))
    status = _column("Move", lambda row: cells.label(row.status))
    reason = _column("Reason", lambda row: cells.sentence(row.reason), wrap=True)

    class Meta:
        name = "residents"


class Plan(Table):
    empty_message = "The host has no servers."

    server = _column("Server", lambda r: cells.server_link(r.server, r.name), True)
    priority = _column("Priority", "priority")
    host = _column("Host", lambda row: cells.host_link(row.host))
    outcome = _column("Outcome", lambda row: cells.label(row.outcome))
    destination = _column("Destination", lambda row: cells.host_link(row.destination))
    reason = _column("Reason", lambda row: cells.sentence(row.reason), wrap=True)

    class Meta:
        name = "plan"


def _part_name(row: PartRow) -> str | None:
    return f"{row.part} (serial {row.serial})" if row.serial else row.part


class Parts(Table):
    empty_message = "No part has errors."

    host = _column("Host", lambda row: cells.host_link(row.host))
    rack = _column("Rack", "rack")
    component = _column("Component", "component")
    part = _column("Slot or Serial Number", _part_name, wrap=True)
    status = _column("Status", lambda row: cells.label(row.status))
    evidence = _column("Evidence", lambda row: cells.lines(row.evidence), wrap=True)
    since = _column("Since", lambda row: cells.moment(row.since))

    class Meta:
        name = "parts"


def failure(report: IncidentReport) -> str:
    """Return the ways in which the host of an incident has failed."""
    return cells.words(", ".join(report.failures)) + (" (drill)" * report.drill)


class Incidents(Table):
    empty_message = "No recent incidents."

    incident = _column(
        "Incident", lambda r: cells.link(cells.url("incident", r.id), r.id)
    )
    host = _column("Host", lambda row: cells.host_link(row.host))
    kind = _column("Failure", failure)
    status = _column("Status", lambda row: cells.label(row.status))
    began = _column("Began", lambda row: cells.moment(row.began))
    affected = _column("Servers", "affected")
    still_down = _column("Still Down", "still_down")
    longest = _column("Longest Downtime", lambda r: cells.duration(r.longest_downtime))

    class Meta:
        name = "incidents"


class Timeline(Table):
    time = _column("Time", lambda row: cells.moment(row.time))
    precision = _column("Precision", lambda row: cells.words(row.precision))
    text = _column("Event", "text", wrap=True)

    class Meta:
        name, verbose_name, hidden_title = "timeline", "Timeline", False


class ServerDowntimes(Table):
    empty_message = "No server was affected."

    server = _column("Server", lambda row: cells.server_link(row.id, row.name), True)
    project = _ProjectColumn(lambda row: row.project)
    role = _column("Role", lambda row: cells.words(row.role))
    outcome = _column("Outcome", lambda row: cells.label(row.outcome))
    destination = _column("Destination", lambda row: cells.host_link(row.destination))
    downtime = _column("Downtime", lambda r: cells.duration(r.downtime, r.precision))

    class Meta:
        name, verbose_name, hidden_title = "downtimes", "Servers", False


class ProjectDowntimes(Table):
    empty_message = "No project was affected."

    project = _ProjectColumn(lambda row: row.project)
    servers = _column("Servers", "servers")
    evicted = _column("Evicted", "evicted")
    still_down = _column("Still Down", "still_down")
    longest = _column(
        "Longest Downtime", lambda r: cells.duration(r.longest, r.precision)
    )
    total = _column("Total Downtime", lambda r: cells.duration(r.total, r.precision))

    class Meta:
        name, verbose_name, hidden_title = "projects", "Projects", False
