"""Checks that the servers' disks would outlive their host."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver.checks.node import COMPUTE, Node, verdict, warning
from nova_uniserver.compute.guests import store
from nova_uniserver.policy.names import some
from nova_uniserver.policy.scheduling.stores import Match, match

_LOSS = "so only servers on volumes would be recovered"
_REMEDY = (
    "Put instances_path on shared storage or use RBD; if it is shared already, name "
    "it in [uniserver] disk_store"
)


def check(node: Node) -> Result:
    return verdict(_findings(node), "The disks are shared")


def _findings(node: Node) -> Iterator[Result]:
    if COMPUTE in node.roles and not store.shared(node.options):
        yield warning(f"This host's disks are local, {_LOSS}", _REMEDY)
    if not node.controls:
        return
    stores = collections.defaultdict(list)
    for host in node.hosts.values():
        if host.usable and host.summary and not host.status.dry_run:
            stores[host.status.store].append(host.name)
    if local := stores.pop("", None):
        yield warning(f"The disks of {some(local)} are local, {_LOSS}", _REMEDY)
    published = {host.status.store for host in node.hosts.values()}
    if alone := _alone(stores, published):
        yield warning(
            f"No other host shares the disks of {some(alone)}, {_LOSS}",
            "Mount the same storage on another, or give both the same disk_store",
        )
    if not (stores or local):
        yield warning(
            "No host has published its storage, as none does in a dry run",
            "Run nova-uniserver check on the hosts",
        )


def _alone(
    stores: Mapping[str, Sequence[str]], published: Collection[str]
) -> list[str]:
    """Return the hosts whose store matches that of no other, given hosts by store."""
    alone: list[str] = []
    for own, names in stores.items():
        sharing = {
            name
            for other, hosts in stores.items()
            if match(own, other, published) is not Match.NONE
            for name in hosts
        }
        alone += (name for name in names if not sharing - {name})
    return alone
