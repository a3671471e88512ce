"""Checks that an evacuated guest could take its disks' locks from the dead host.

librbd blocklists a lock's holder before it breaks the lock. If its Ceph user may not,
the guest boots and every write fails.
"""

import base64
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any
from xml.etree import ElementTree

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver.checks import blocklist
from nova_uniserver.checks.blocklist import CephLogin
from nova_uniserver.checks.node import (
    Node,
    failure,
    success,
    warning,
)
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.names import some

LIBVIRT_TIMEOUT = 30.0
_BY_HAND = "With ceph auth get, check that its mon capability is 'profile rbd'"


@dataclasses.dataclass
class _InUse:
    """What libvirt knows. Cinder names a volume's user only when it is attached."""

    logins: list[CephLogin]
    #: The UUIDs of the Ceph secrets that no guest uses.
    idle_secrets: set[str]


def check(node: Node) -> Iterator[Result]:
    options = node.options.libvirt
    if not node.computes or "libvirt" not in (node.options.compute_driver or ""):
        return
    logins, known = [], set()
    if options.images_type == "rbd":
        logins.append(
            CephLogin(options.rbd_user or "admin", options.images_rbd_ceph_conf)
        )
        known.add((options.rbd_secret_uuid or "").lower())
    try:
        in_use = _read_libvirt(options.connection_uri or "qemu:///system")
    except Unreachable as error:
        yield _unknown("the Ceph user of volumes", error)
    else:
        logins += in_use.logins
        if idle := sorted(in_use.idle_secrets - known):
            who = f"the Ceph user of libvirt's secret {some(idle)}"
            yield _unknown(who, "no guest here has a disk that names it")
    yield from {each.details: each for each in _findings(logins)}.values()
    if users := some(sorted({f"client.{each.user}" for each in logins})):
        yield success(f"These may blocklist a dead host: {users}")


def _findings(logins: list[CephLogin]) -> Iterator[Result]:
    for login in logins:
        try:
            if not blocklist.allowed(login):
                yield failure(
                    f"The Ceph user client.{login.user} may not blocklist, so an "
                    "evacuated guest could not write to its disk",
                    "With ceph auth caps, give it mon 'profile rbd', and repeat its "
                    "other capabilities",
                )
        except Unreachable as error:
            yield _unknown(f"the Ceph user client.{login.user}", error)


def _unknown(who: str, why: object) -> Result:
    return warning(f"Cannot tell whether {who} may blocklist: {why}", _BY_HAND)


def _read_libvirt(uri: str) -> _InUse:
    """Read libvirt in a thread, since its calls have no timeout."""
    answer: futures.Future[_InUse] = futures.Future()

    def read() -> None:
        try:
            with contextlib.closing(_connect(uri)) as connection:
                answer.set_result(_in_use(connection))
        except Exception as error:
            if not answer.done():
                answer.set_exception(Unreachable(f"libvirt: {error}"))

    threading.Thread(target=read, name="uniserver-libvirt", daemon=True).start()
    try:
        return answer.result(LIBVIRT_TIMEOUT)
    except TimeoutError:
        raise Unreachable(f"libvirt gave no answer in {LIBVIRT_TIMEOUT:g} s") from None


def _connect(uri: str) -> Any:
    """Connect as Nova does: with the login in auth.conf, and without a prompt."""
    import libvirt

    libvirt.registerErrorHandler(lambda *_: None, None)
    kinds = [libvirt.VIR_CRED_AUTHNAME, libvirt.VIR_CRED_PASSPHRASE]
    # A read-only connection is not given the secrets.
    return libvirt.openAuth(uri, [kinds, lambda asked, _: -1 if asked else 0, None], 0)


def _in_use(connection: Any) -> _InUse:
    secrets = {
        each.UUIDString(): each
        for each in connection.listAllSecrets()
        if ElementTree.fromstring(each.XMLDesc()).find("usage[@type='ceph']")
        is not None
    }
    disks = {disk for guest in connection.listAllDomains() for disk in _disks(guest)}
    logins = [
        CephLogin(
            user, None, monitors, base64.b64encode(secrets[uuid].value()).decode()
        )
        for user, uuid, monitors in sorted(disks)
        if uuid in secrets
    ]
    return _InUse(logins, set(secrets) - {uuid for _, uuid, _ in disks})


def _disks(guest: Any) -> Iterator[tuple[str, str, str]]:
    """Yield the user, the secret's UUID and the monitors of each disk with cephx."""
    for disk in ElementTree.fromstring(guest.XMLDesc()).iterfind("devices/disk"):
        auth, secret = disk.find(".//auth"), disk.find(".//auth/secret[@type='ceph']")
        if auth is not None and secret is not None:
            monitors = ",".join(sorted(map(_address, disk.iterfind("source/host"))))
            yield auth.get("username", ""), secret.get("uuid", ""), monitors


def _address(host: ElementTree.Element) -> str:
    name, port = host.get("name", ""), host.get("port")
    if ":" in name:
        name = f"[{name.strip('[]')}]"
    return f"{name}:{port}" if port else name
