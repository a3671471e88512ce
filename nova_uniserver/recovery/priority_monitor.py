"""Publishes the recovery service's options, and alerts on mistakes in the rules."""

import math
import socket
from collections.abc import Iterable

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import flavors, projects
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import host_summary, published_settings
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.cloud.marks.published_settings import (
    RECOVERY,
    SCHEDULER,
    Publication,
)
from nova_uniserver.policy import priority_audit
from nova_uniserver.policy.priority_audit import Finding
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status import settings_in_force

# Multiples of the service's interval between two readings of each. The lists of hosts
# and of servers are slow to make in a large cloud.
_MARKS, _FLAVORS, _HOSTS, _PROJECTS, _SERVERS = 3, 6, 30, 60, 360
# And those after which a service that is not active counts as a standby.
_STANDBY = 6


class PriorityMonitor:
    """Each public method is one loop's round, and returns the seconds to the next."""

    def __init__(
        self,
        compute: ComputeApi,
        mark_store: MarkStore,
        executor: Executor,
        options: cfg.ConfigOpts,
    ) -> None:
        self._compute, self._mark_store, self._executor = compute, mark_store, executor
        self._priorities = conf.priority.settings(options)
        self._values = conf.shared.values(options, conf.shared.RECOVERY)
        self._interval: float = options.uniserver_recovery.interval
        self._started = clock.monotonic()
        self._hosts: settings_in_force.Summaries = {}
        self._hosts_read = self._servers_read = -math.inf
        #: For each name that is no flavor's, whether a server still has that flavor.
        self._in_use: dict[str, bool] = {}
        self._unconfirmed_projects = set(self._priorities.exempt_projects)

    def publish(self) -> float:
        """Renew this service's record, and remove those of services long gone."""
        stored, own = self._mark_store.read().settings, self._own()
        changes = {
            **dict.fromkeys(published_settings.expired(stored, own.time)),
            **published_settings.changes(stored, own),
        }
        if changes:
            self._executor.write(lambda: self._mark_store.write_settings(changes))
        return _MARKS * self._interval

    def compare(self, *, active: bool) -> float:
        """Compare this service with all others, or a standby with the active one."""
        if not active and clock.monotonic() - self._started < _STANDBY * self._interval:
            # It may be about to replace the service that wrote the record.
            return self._interval
        own, marks = self._own(), self._mark_store.read()
        others = settings_in_force.running(marks, SCHEDULER if active else RECOVERY)
        label = own.label if active else f"the standby on {own.host}"
        services = {
            label: conf.shared.summary(own.values),
            **settings_in_force.of_services(others),
            **(self._host_summaries() if active else {}),
        }
        self._report(priority_audit.differences(services), reason="options_differ")
        return _MARKS * self._interval

    def check_flavors(self) -> float:
        """Alert on extra specs without effect, and on names that are no flavor's."""
        found, rules = flavors.listed(self._compute), self._priorities
        self._report(priority_audit.bad_flavors(found, rules), reason="bad_extra_spec")
        missing = priority_audit.named_flavors(rules).keys() - {f.name for f in found}
        in_use = self._still_in_use(missing)
        unknown = priority_audit.unknown_flavors(found, in_use, rules)
        self._report(unknown, reason="unknown_flavor")
        return _FLAVORS * self._interval

    def check_projects(self) -> float:
        """Alert on each exempt project that does not exist."""
        api, pending = self._compute, self._unconfirmed_projects
        pending -= {each for each in pending if projects.exists(api, each)}
        findings = [
            priority_audit.unknown_project(each, projects.named(api.access, each))
            for each in sorted(pending)
        ]
        self._report(findings, reason="unknown_project")
        return _PROJECTS * self._interval

    def _own(self) -> Publication:
        host = socket.gethostname()
        return Publication(RECOVERY, host, int(clock.now()), self._values)

    def _host_summaries(self) -> settings_in_force.Summaries:
        if clock.monotonic() - self._hosts_read >= _HOSTS * self._interval:
            self._hosts = settings_in_force.of_hosts(
                {
                    view["service"]["host"]: host_summary.read(view["cpu_info"])
                    for view in self._compute.hypervisors()
                    if view["state"] == "up" and view["hypervisor_type"] != "ironic"
                }
            )
            self._hosts_read = clock.monotonic()
        return self._hosts

    def _still_in_use(self, names: set[str]) -> set[str]:
        due = clock.monotonic() - self._servers_read >= _SERVERS * self._interval
        if names and (due or not names <= self._in_use.keys()):
            used = {s.flavor["original_name"] for s in self._compute.servers({})}
            self._in_use = {name: name in used for name in names}
            self._servers_read = clock.monotonic()
        return {name for name in names if self._in_use[name]}

    def _report(self, findings: Iterable[Finding], reason: str) -> None:
        """Alert on each finding that the last round did not have for this reason."""
        executor, found = self._executor, {repr(each.key): each for each in findings}
        new = [each for key, each in found.items() if executor.is_new(reason, key)]
        executor.clear_alerts(reason)
        for key in found:
            executor.is_new(reason, key)
        for each in new:
            predicate = f"finds that {each.cause}. {each.remedy}"
            executor.report(Kind.PRIORITY_RULES, predicate, reason=reason)
