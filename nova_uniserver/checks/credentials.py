"""Do the credentials allow what this node's services ask, and not much more?"""

from collections.abc import Iterator

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver.checks.node import Node, failure, verdict, warning
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.exception import Refused, Unreachable


def check(node: Node) -> Result:
    return verdict(_findings(node), "The compute and placement APIs accept them")


def _findings(node: Node) -> Iterator[Result]:
    compute = node.compute
    placement = PlacementApi(compute.access)
    try:
        ours = node.marks.user
        placement.traits(marks.PREFIX)
        placement.find([("name", node.options.host)])
        if node.controls:
            compute.call("GET", "/servers?all_tenants=1&limit=1")
            compute.services()
            placement.uses_anything(marks.HOLD_PROJECT)
    except (Refused, Unreachable) as error:
        kind = "the password" if node.controls else "a credential with our access rules"
        yield failure(
            str(error),
            f"Give [uniserver_auth] {kind} of a user with the admin role, and check "
            "its auth_url, region_name and interface",
        )
        return
    if ours and ours != compute.user():
        yield failure(
            f"The recovery service is the user {ours}, but this node {compute.user()}",
            "Let all our services log in as one user",
        )
    if not node.controls and "password" in node.options.uniserver_auth.auth_type:
        yield warning(
            "This compute host holds an admin's password",
            "Give it an application credential with our access rules",
        )
