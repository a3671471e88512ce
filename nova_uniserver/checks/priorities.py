"""Do the flavors, the names in the rules and all services agree on priorities?"""

from collections.abc import Iterator

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks import options
from nova_uniserver.checks.node import SCHEDULER, Node, verdict, warning
from nova_uniserver.cloud import flavors, projects
from nova_uniserver.policy import priority_audit
from nova_uniserver.policy.priority_audit import Finding, Flavor
from nova_uniserver.status import settings_in_force


def check(node: Node) -> Result | None:
    if not node.controls:
        return None
    findings = [*_differences(node), *_mistakes(node)]
    return verdict(
        (warning(f.cause[0].upper() + f.cause[1:], f.remedy) for f in findings),
        "The flavors, the names in the rules and the services' options agree",
    )


def _differences(node: Node) -> Iterator[Finding]:
    names = conf.shared.SCHEDULER if SCHEDULER in node.roles else conf.shared.PRIORITY
    return priority_audit.differences(
        {
            "this node's files": conf.shared.summary(
                conf.shared.values(node.options, names)
            ),
            **settings_in_force.of_fleet(node.marks, node.hosts),
        }
    )


def _mistakes(node: Node) -> Iterator[Finding]:
    api, rules = node.compute, conf.priority.settings(options.in_force(node))
    found = flavors.listed(api)
    copies = [Flavor(s.flavor["original_name"], s.extra_specs) for s in api.servers({})]
    yield from priority_audit.bad_flavors(found, rules)
    yield from priority_audit.bad_copies(copies, rules)
    yield from priority_audit.unknown_flavors(found, {c.name for c in copies}, rules)
    for each in sorted(rules.exempt_projects):
        if not projects.exists(api, each):
            yield priority_audit.unknown_project(each, projects.named(api.access, each))
