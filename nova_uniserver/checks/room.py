"""Could the cloud take the servers of its largest host?"""

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver.checks import options as node_options
from nova_uniserver.checks.node import Node, failure, verdict, warning
from nova_uniserver.status.plans import HostPlanner


def check(node: Node) -> Result | None:
    if not node.controls:
        return None
    options = node_options.in_force(node)
    forecast = HostPlanner(node.compute, node.hosts, options)

    def load(name: str) -> tuple[int, int]:
        flavors = [each.flavor for each in forecast.servers.get(name, ())]
        return sum(f["ram"] for f in flavors), sum(f["vcpus"] for f in flavors)

    names = [name for name, host in node.hosts.items() if host.usable]
    if not names:
        return warning("No host is up and enabled", "Check again once one is")
    name = max(names, key=load)
    outlooks = forecast.of(node.hosts[name], hindered=False)
    short = [each.priority for each in outlooks if each.fate and each.fate.lacks_room]
    if short:
        high = max(short) >= options.uniserver.high_priority_threshold
        return (failure if high else warning)(
            f"If {name} died, {len(short)} of its servers would find no room, of "
            f"priority up to {max(short)}",
            f"Add or free room; nova-uniserver host plan {name} lists them",
        )
    if lost := [e.fate.reason for e in outlooks if e.fate and not e.fate.destination]:
        return warning(
            f"If {name} died, {len(lost)} of its servers would stay down whatever the "
            f"room, the first because {lost[0]}",
            f"See nova-uniserver host plan {name}",
        )
    evicted = sum(len(each.fate.victims) for each in outlooks if each.fate)
    price = f", by evicting {evicted}" if evicted else ""
    return verdict((), f"There is room for the servers of {name}{price}")
