"""What we ask of the placement API."""

from nova_uniserver.cloud.api import Api
from nova_uniserver.conf.auth import Access

MICROVERSION = "1.36"


class PlacementApi(Api):
    def __init__(self, access: Access) -> None:
        super().__init__(access, "placement", access.placement_endpoint, MICROVERSION)

    def traits(self, prefix: str) -> set[str]:
        return set(self.call("GET", f"/traits?name=startswith:{prefix}")["traits"])

    def providers(self, *required: str) -> dict[str, str]:
        """Names by UUID. Each trait must exist; one after "!" is forbidden."""
        answer = self.call("GET", f"/resource_providers?required={','.join(required)}")
        return {each["uuid"]: each["name"] for each in answer["resource_providers"]}
