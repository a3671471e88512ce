"""Lists the cloud's flavors."""

from urllib import parse

from nova_uniserver.cloud.api import Api
from nova_uniserver.policy.priority_audit import Flavor


def listed(api: Api) -> list[Flavor]:
    """Return the public and the private flavors."""
    found: list[Flavor] = []
    query = {"is_public": "None"}
    while True:
        page = api.call("GET", f"/flavors/detail?{parse.urlencode(query)}")
        for view in page["flavors"]:
            if "extra_specs" not in view:
                # The list has them from microversion 2.61.
                path = f"/flavors/{parse.quote(view['id'])}/os-extra_specs"
                view.update(api.call("GET", path))
            found.append(Flavor(view["name"], view["extra_specs"], view["id"]))
        if not (page["flavors"] and page.get("flavors_links")):
            return found
        query["marker"] = found[-1].id
