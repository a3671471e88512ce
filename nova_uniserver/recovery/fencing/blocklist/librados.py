"""The program that calls Ceph. It reads one request, and prints one answer as JSON.

It is a process of its own, since a call of librados can be ended in no other way.
"""

import errno
import ipaddress
import itertools
import json
import math
import signal
import struct
import sys
import time
from collections.abc import Iterable
from concurrent import futures
from typing import Any

from nova_uniserver.policy.recovery.blocklist import Entry

# Each entry of the blocklist expires, and has no field for its owner. Ours end in a
# month in which no other does, and within Ceph's 32 bits.
_END, _LAST_MONTH = 4087756800, "2099-07-"
_OBJECT_PREFIX = "uniserver."
_RJENKINS = 2
_AT_ONCE = 16


class CephFailed(Exception):
    """Ceph has refused a request. The message says why."""


class Cluster:
    def __init__(self, login: dict[str, str], address: str, timeout: float) -> None:
        import rados
        import rbd  # type: ignore[import-not-found]

        self._rados, self._rbd, self._address = rados, rbd, address
        # So that Ceph's own error comes before this process is killed.
        seconds = str(math.ceil(timeout / 2))
        settings = {
            "client_mount_timeout": seconds,
            "rados_mon_op_timeout": seconds,
            "rados_osd_op_timeout": seconds,
            # A ceph.conf for QEMU names files that we must not create.
            "admin_socket": "",
            "log_file": "",
        }
        if login["keyring"]:
            settings["keyring"] = login["keyring"]
        self._client = rados.Rados(
            rados_id=login["user"], conffile=login["conf"], conf=settings
        )
        self._client.connect()

    def view(self, names: list[str]) -> dict[str, Any]:
        """Return the fields of a CephView. The blocklist is read last."""
        with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
            images = dict(zip(names, pool.map(self._image, names), strict=True))
        monitors = self._command("mon dump")["mons"]
        return {
            "address": self._address,
            "fsid": self._client.get_fsid(),
            "monitors": [_ip(each["addr"]) for each in monitors],
            "images": {name: each for name, each in images.items() if each},
            "entry": self._entry(),
        }

    def add(self, _: list[str]) -> Entry:
        """Blocklist the address unless it has an entry, and return its entry."""
        if self._entry() is Entry.NONE:
            self._change("add", expire=_END - time.time())
        return self._entry()

    def remove(self, _: list[str]) -> Entry:
        """Remove the address's entry if it is ours, and return the entry that was."""
        if (entry := self._entry()) is Entry.OURS:
            self._change("rm")
        return entry

    def spread(self, names: list[str]) -> Entry:
        """Make each OSD that serves these images know the blocklist. Return the entry.

        An OSD learns of a new map late, or from a request. A placement group answers a
        request only once it has the sender's map, so each group gets one.
        """
        entry, pools = self._entry(), self._command("osd dump")["pools"]
        self._client.wait_for_latest_osdmap()
        used = {number for name in names for number in self._pools_of(name)}
        for pool in (each for each in pools if each["pool"] in used):
            if pool["object_hash"] != _RJENKINS:
                raise CephFailed(f"pool {pool['pool_name']} has an unknown object_hash")
            with self._client.open_ioctx2(pool["pool"]) as context:
                self._touch(context, objects_in_each_group(pool["pg_num"]))
        return entry

    def rights(self, _: list[str]) -> bool:
        """Return whether the user may add and remove an entry, and change nothing.

        A monitor checks the user's rights before it parses the address.
        """
        command = {"prefix": "osd blocklist", "addr": "nova-uniserver-check"}
        requests = (json.dumps(command | {"blocklistop": op}) for op in ("add", "rm"))
        answers = (self._client.mon_command(each, b"") for each in requests)
        return all("unable to parse address" in message for _, _, message in answers)

    def _touch(self, context: Any, names: Iterable[str]) -> None:
        requests = [context.aio_stat(name, lambda *_: None) for name in names]
        # No callback may be left to run while Python exits.
        for each in requests:
            each.wait_for_complete_and_cb()
        for each in requests:
            if (status := -each.get_return_value()) not in (0, errno.ENOENT):
                cause = errno.errorcode.get(status, status)
                raise CephFailed(f"a placement group does not answer: {cause}")

    def _open(self, context: Any, name: str) -> Any:
        # For a missing image, librbd tries an object that the user may not read.
        context.stat(f"rbd_id.{name}")
        # An image that is open for reading is not watched.
        return self._rbd.Image(context, name, read_only=True)

    def _image(self, name: str) -> dict[str, Any] | None:
        pool, _, short = name.partition("/")
        rados, rbd = self._rados, self._rbd
        try:
            with self._client.open_ioctx(pool) as io, self._open(io, short) as image:
                locks = image.list_lockers() or {"lockers": ()}
                return {
                    "watchers": [_ip(each["addr"]) for each in image.watchers_list()],
                    "lockers": [_ip(address) for _, _, address in locks["lockers"]],
                }
        except (rados.ObjectNotFound, rbd.ImageNotFound):
            return None
        except (rados.PermissionError, rbd.PermissionError):
            return {"error": f"the Ceph user may not read the headers in pool {pool}"}

    def _pools_of(self, name: str) -> set[int]:
        pool, _, short = name.partition("/")
        with self._client.open_ioctx(pool) as io, self._open(io, short) as image:
            return {io.get_pool_id(), image.data_pool_id()}

    def _entry(self) -> Entry:
        for address, until in self._command("osd dump")["blocklist"].items():
            if address.endswith(":0/0") and _ip(address) == self._address:
                return Entry.OURS if until.startswith(_LAST_MONTH) else Entry.FOREIGN
        return Entry.NONE

    def _change(self, verb: str, **more: float) -> None:
        host = f"[{self._address}]" if ":" in self._address else self._address
        self._command("osd blocklist", blocklistop=verb, addr=f"{host}:0/0", **more)

    def _command(self, prefix: str, **arguments: object) -> Any:
        request = json.dumps({"prefix": prefix, "format": "json", **arguments})
        status, output, message = self._client.mon_command(request, b"")
        if status:
            cause = message or errno.errorcode.get(-status, status)
            raise CephFailed(f"{prefix}: {cause}")
        return json.loads(output) if output.strip() else None


def _ip(client: str) -> str:
    """Return the IP address in one of Ceph's, such as v1:192.0.2.7:0/3710."""
    host = client.removeprefix("v1:").removeprefix("v2:").rpartition(":")[0]
    return str(ipaddress.ip_address(host.strip("[]")))


def objects_in_each_group(groups: int) -> list[str]:
    """Return one name of an object for each placement group of a pool."""
    mask, found = (1 << (groups - 1).bit_length()) - 1, dict[int, str]()
    names = (f"{_OBJECT_PREFIX}{number}" for number in itertools.count())
    while len(found) < groups:
        group = _hash(name := next(names)) & mask
        found.setdefault(group if group < groups else group & mask >> 1, name)
    return list(found.values())


def _hash(name: str) -> int:
    """Return Bob Jenkins's hash lookup2, by which Ceph places an object."""
    data, state = name.encode(), [0x9E3779B9, 0x9E3779B9, 0]
    whole = len(data) - len(data) % 12
    # In the last block, the lowest byte of the third word is the name's length.
    rest = data[whole:].ljust(11, b"\0")
    blocks = data[:whole] + rest[:8] + bytes([len(data)]) + rest[8:]
    for words in struct.iter_unpack("<3I", blocks):
        state = [(old + new) % 2**32 for old, new in zip(state, words, strict=True)]
        for step, shift in enumerate((-13, 8, -13, -12, 16, -5, -3, 10, -15)):
            own, second, third = (state[(step + n) % 3] for n in range(3))
            shifted = third << shift if shift > 0 else third >> -shift
            state[step % 3] = ((own - second - third) ^ shifted) % 2**32
    return state[2]


def main() -> None:
    action, login, address, names, timeout = json.load(sys.stdin)
    # If the service is killed, its successor must know when this process has ended.
    signal.alarm(math.ceil(timeout))
    try:
        answer = getattr(Cluster(login, address, timeout), action)(names)
    except ImportError:
        sys.exit(f"{sys.executable} cannot import Ceph's modules rados and rbd")
    except Exception as error:
        sys.exit(str(error))
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
