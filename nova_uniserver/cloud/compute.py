"""What we ask of the compute API."""

from typing import Any

from nova_uniserver.cloud.api import Api
from nova_uniserver.conf.auth import Access

# The first at which a queued live migration can be aborted.
MICROVERSION = "2.65"


class ComputeApi(Api):
    def __init__(self, access: Access) -> None:
        super().__init__(access, "compute", access.compute_endpoint, MICROVERSION)

    def live_migrate(self, server: str) -> None:
        self._act(server, "os-migrateLive", {"host": None, "block_migration": "auto"})

    def abort_migration(self, server: str, migration: int) -> None:
        self.call("DELETE", f"/servers/{server}/migrations/{migration}")

    def force_migration(self, server: str, migration: int) -> None:
        path = f"/servers/{server}/migrations/{migration}/action"
        self.call("POST", path, {"force_complete": None})

    def cold_migrate(self, server: str) -> None:
        self._act(server, "migrate")

    def confirm_migration(self, server: str) -> None:
        self._act(server, "confirmResize")

    def reset_state(self, server: str) -> None:
        self._act(server, "os-resetState", {"state": "active"})

    def delete(self, server: str) -> None:
        self.call("DELETE", f"/servers/{server}")

    def _act(self, server: str, action: str, arguments: Any = None) -> None:
        self.call("POST", f"/servers/{server}/action", {action: arguments})
