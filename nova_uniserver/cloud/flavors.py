"""Lists the cloud's flavors."""

from urllib import parse

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.policy.priority_audit import Flavor


def listed(api: ComputeApi) -> list[Flavor]:
    """Return the public and the private flavors."""
    found, query = [], {"is_public": "None"}
    for view in api.pages("/flavors/detail", query, "flavors", "id", "flavors_links"):
        if "extra_specs" not in view:
            # The list has them from microversion 2.61.
            path = f"/flavors/{parse.quote(view['id'])}/os-extra_specs"
            view.update(api.call("GET", path))
        found.append(Flavor(view["name"], view["extra_specs"], view["id"]))
    return found
