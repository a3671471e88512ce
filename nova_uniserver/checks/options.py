"""Checks that the options are valid, on the right node, and agree with others."""

from collections.abc import Iterator

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import (
    Node,
    failure,
    success,
    warning,
)
from nova_uniserver.cloud import flavors, projects
from nova_uniserver.policy import priority_audit
from nova_uniserver.policy.names import some
from nova_uniserver.policy.priority_audit import Finding, Flavor
from nova_uniserver.policy.recovery import heartbeats
from nova_uniserver.policy.scheduling import preemption
from nova_uniserver.recovery.detection.databases import Databases
from nova_uniserver.recovery.leadership import Leadership
from nova_uniserver.reporting import outlets
from nova_uniserver.sources.injector import InjectorSource
from nova_uniserver.status import settings_in_force

_DELETE = "delete the group here, unless a controller's service reads the same file"
# The groups that only controllers read, and what to do about each on a host.
_MOVED = {
    conf.drain.GROUP: f"Set these options for the recovery service, then {_DELETE}",
    conf.auth.GROUP: "Keep the login and reads_volume_keys on the controllers, and "
    f"{_DELETE}. Delete an application credential in Keystone once no host uses it",
}


def check_options(node: Node) -> Iterator[Result]:
    options = node.options
    conf.check(options)
    outlets.check(options)
    conf.priority.settings(options)
    if node.computes:
        conf.health.settings(options)
        if injector := conf.injector.settings(options):
            InjectorSource(injector, lambda: conf.margins.settings(options).mode)
    if node.controls:
        conf.drain.settings(options)
    if node.recovers:
        conf.recovery.settings(options)
        conf.evacuation.settings(options)
        if urls := list(filter(None, options.uniserver_fencing.heartbeat_database)):
            Databases(urls, node.compute).compare()
        Leadership(options.uniserver_recovery.coordination_url)
    dry = ", in a dry run" if options.uniserver.dry_run else ""
    yield success(f"Valid for {' and '.join(node.roles)}{dry}")


def check_moved_options(node: Node) -> Iterator[Result]:
    """Name each option in a compute host's files that only controllers read."""
    if node.controls:
        return
    written = conf.files.assignments(node.options)
    for group, remedy in _MOVED.items():
        found = [each for each in written if each.group == group]
        if names := ", ".join(dict.fromkeys(each.name for each in found)):
            paths = ", ".join(dict.fromkeys(str(each.path) for each in found))
            cause = f"A compute host does not read [{group}] {names}, set in {paths}"
            yield warning(cause, remedy)
    yield success("This host sets none that only controllers read")


def check_timings(node: Node) -> Iterator[Result]:
    options = node.options
    if options.service_down_time <= options.report_interval:
        yield failure(
            "Nova would take a host for down between two heartbeats",
            "Set service_down_time to several times report_interval",
        )
    if node.schedules:
        settings = conf.preemption.settings(options)
        allowed, _ = preemption.time_limits(options.long_rpc_timeout, settings)
        if settings.preempt_on and allowed <= options.shutdown_timeout:
            yield warning(
                f"A victim has {allowed:g} s to go, and may take "
                f"{options.shutdown_timeout} s only to shut down",
                "Raise [uniserver_preemption] timeout and long_rpc_timeout, or lower "
                "shutdown_timeout",
            )
    if node.recovers:
        fencing = conf.fencing.settings(options)
        needs = {
            name: heartbeats.shortest_silence(
                summary.report_interval, fencing.watch_interval
            )
            for name, host in node.hosts.items()
            if (summary := host.summary)
        }
        if slow := [h for h, least in needs.items() if least > fencing.guards.silence]:
            yield failure(
                f"The heartbeats of {some(slow)} are too far apart for the silence",
                f"Raise [uniserver_fencing] silence to {max(needs.values()):g}, or "
                "lower their report_interval",
            )
    yield success("They agree")


def check_priorities(node: Node) -> Iterator[Result]:
    if not node.controls:
        return
    for each in (*_differences(node), *_mistakes(node)):
        yield warning(each.cause[0].upper() + each.cause[1:], each.remedy)
    yield success("The flavors, the names in the rules and the services' options agree")


def _differences(node: Node) -> Iterator[Finding]:
    names = conf.shared.SCHEDULER if node.schedules else conf.shared.PRIORITY
    return priority_audit.differences(
        {
            "this node's files": conf.shared.summary(
                conf.shared.values(node.options, names)
            ),
            **settings_in_force.of_fleet(node.marks, node.hosts),
        }
    )


def _mistakes(node: Node) -> Iterator[Finding]:
    api, rules = node.compute, conf.priority.settings(node.options_in_force())
    found = flavors.listed(api)
    copies = [Flavor(s.flavor["original_name"], s.extra_specs) for s in api.servers({})]
    yield from priority_audit.bad_flavors(found, rules)
    yield from priority_audit.bad_copies(copies, rules)
    yield from priority_audit.unknown_flavors(found, {c.name for c in copies}, rules)
    for each in sorted(rules.exempt_projects):
        if not projects.exists(api, each):
            yield priority_audit.unknown_project(each, projects.named(api.access, each))
