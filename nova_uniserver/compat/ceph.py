"""Asks Ceph through Nova's own client, which has moved between releases."""

import dataclasses
import importlib
from typing import Any

from nova_uniserver.compat import abilities, threads

_CLIENT = (
    "nova.storage.rbd_utils"
    if abilities.CLAIMS
    else "nova.virt.libvirt.storage.rbd_utils"
)


@dataclasses.dataclass(frozen=True)
class Pool:
    name: str
    #: The path of ceph.conf, or empty for Ceph's default.
    configuration: str
    user: str | None

    def fsid(self) -> str:
        """Return the id of the cluster. In an outage this waits for minutes."""
        found = threads.in_a_real_thread(self._client().get_fsid)
        return found.decode() if isinstance(found, bytes) else str(found)

    def has_image(self, name: str) -> bool:
        return bool(self._client().exists(name))

    def _client(self) -> Any:
        client = importlib.import_module(_CLIENT).RBDDriver
        user = {"user" if abilities.CLAIMS else "rbd_user": self.user}
        return client(pool=self.name, ceph_conf=self.configuration, **user)
