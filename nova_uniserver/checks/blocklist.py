"""Finds out whether a Ceph user may blocklist, without blocklisting anybody.

A user cannot read its own capabilities. But a monitor checks them before it parses a
command's address. So we send librbd's command with a word that is no address: "access
denied" means no, and "unable to parse address" means yes.

librados runs in a process of its own, since it may wait for minutes.
"""

import dataclasses
import errno
import json
import sys
from typing import Any

from nova_uniserver import programs
from nova_uniserver.exception import Unreachable

# "profile rbd" allows only an address that ends in a slash and a number.
_NO_ADDRESS = "nova-uniserver-check/0"
# Seconds for each of librados's steps, and for all.
STEP_TIMEOUT, _TIMEOUT = 10, 60


@dataclasses.dataclass(frozen=True)
class CephLogin:
    user: str
    #: The path of ceph.conf, empty for Ceph's default, or None for no file.
    configuration: str | None = None
    monitors: str = ""
    #: In base64. Without it, the keyring that ceph.conf names is used.
    key: str = dataclasses.field(default="", repr=False)


def allowed(login: CephLogin) -> bool:
    """Return whether this user may blocklist. Raise Unreachable if that is unknown."""
    request = json.dumps([dataclasses.asdict(login), STEP_TIMEOUT])
    done = programs.run([sys.executable, "-m", __name__], _TIMEOUT, request)
    if done is None:
        raise Unreachable(f"Ceph gave no answer in {_TIMEOUT} s")
    if done.returncode:
        raise Unreachable(done.stderr.strip().rpartition("\n")[2])
    return done.stdout.split()[-1:] == ["True"]


def query_monitor(cluster: Any) -> bool:
    """Return the monitor's verdict. As librados does, fall back on the old name."""
    # The command was renamed in Pacific.
    for name in ("blocklist", "blacklist"):
        command = {"prefix": f"osd {name}", f"{name}op": "add", "addr": _NO_ADDRESS}
        status, _, message = cluster.mon_command(json.dumps(command), b"")
        if status == -errno.EACCES:
            return False
        if "unable to parse address" in message:
            return True
        if status != -errno.EINVAL:
            break
    raise Unreachable(f"the monitor answers {status}: {message}")


def _connect(login: CephLogin, timeout: int) -> Any:
    import rados

    settings = {
        "client_mount_timeout": str(timeout),
        "rados_mon_op_timeout": str(timeout),
        # A ceph.conf for QEMU names files that we must not create.
        "admin_socket": "",
        "log_file": "",
    }
    if login.key:
        settings |= {"key": login.key, "mon_host": login.monitors}
    cluster = rados.Rados(
        rados_id=login.user, conffile=login.configuration, conf=settings
    )
    cluster.connect()
    return cluster


if __name__ == "__main__":
    fields, seconds = json.load(sys.stdin)
    try:
        connection = _connect(CephLogin(**fields), seconds)
        try:
            print(query_monitor(connection))
        finally:
            connection.shutdown()
    except Exception as error:
        sys.exit(str(error))
