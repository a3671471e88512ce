"""What a lab consists of, and where its files lie."""

import dataclasses
import hmac
import json
import os
import secrets
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[2]
HOME = Path(os.environ.get("UNISERVER_LAB_DIR", ROOT / ".lab")).resolve()
#: Python modules that the services import from outside the virtual environment.
MODULES = HOME / "modules"
#: The source of an earlier release, and the package that is built from it.
RELEASE_SOURCE, RELEASE = HOME / "release-source", HOME / "release"
BIN, ETC = Path(sys.prefix, "bin"), Path(sys.prefix, "etc")

CONTROL = "control"
# Reserved for documentation, and known only inside the lab's namespaces.
NETWORK, STORAGE_NETWORK = "192.0.2", "203.0.113"
#: The control node's addresses. Ceph or GlusterFS listens on the second.
CONTROL_ADDRESS, STORAGE_ADDRESS = f"{NETWORK}.1", f"{STORAGE_NETWORK}.1"
MAX_HOSTS = 200
PROFILES = ("gluster", "ceph")

#: The type and the path in the catalog, by API.
APIS = {
    "keystone": ("identity", "/v3"),
    "glance": ("image", ""),
    "neutron": ("network", ""),
    "placement": ("placement", ""),
    "nova-api": ("compute", "/v2.1"),
    "cinder": ("volumev3", "/v3"),
}

#: Values by group and name, as in nova.conf.
Options = Mapping[str, Mapping[str, Any]]


class LabError(Exception):
    """A failure of the lab, which is shown as one line."""


@dataclasses.dataclass
class Plan:
    hosts: list[str]
    fake: bool
    #: The admin's. The APIs are open to all who are logged in to this machine.
    password: str
    #: Each API's port, both in the lab and on the machine's loopback.
    ports: dict[str, int]
    #: Whether it has Ceph, Cinder, Neutron's agents, SSH and Linux guests.
    ceph: bool = False
    #: The git commit of the release that it starts with, or none for the checkout.
    release: str = ""
    #: The hosts of a fake lab that have libvirt and QEMU, on local disks.
    real: list[str] = dataclasses.field(default_factory=list)
    ready: bool = False

    @classmethod
    def new(cls, hosts: int, *, fake: bool = False, ceph: bool = False) -> Self:
        apis = [api for api in APIS if ceph or api != "cinder"]
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in apis]
        ports = dict(
            zip(apis, (each.getsockname()[1] for each in sockets), strict=True)
        )
        for each in sockets:
            each.close()
        names = [f"host{number}" for number in range(1, hosts + 1)]
        return cls(names, fake, secrets.token_hex(16), ports, ceph=ceph)

    @classmethod
    def load(cls) -> Self:
        return cls(**json.loads((HOME / "plan.json").read_text()))

    def save(self) -> None:
        (HOME / "plan.json").write_text(json.dumps(dataclasses.asdict(self)))

    def secret(self, user: str) -> str:
        """Return a user's password, which does not reveal the admin's."""
        return hmac.digest(self.password.encode(), user.encode(), "sha256").hex()[:32]

    def address(self, host: str, network: str = NETWORK) -> str:
        return f"{network}.{1 if host == CONTROL else 11 + self.hosts.index(host)}"

    def url(self, api: str, *, inside: bool = True) -> str:
        address = CONTROL_ADDRESS if inside else "127.0.0.1"
        return f"http://{address}:{self.ports[api]}{APIS[api][1]}"

    def environment(self) -> dict[str, str]:
        return {
            "OS_AUTH_URL": self.url("keystone", inside=False),
            "OS_AUTH_TYPE": "password",
            "OS_USERNAME": "admin",
            "OS_PASSWORD": self.password,
            "OS_PROJECT_NAME": "admin",
            "OS_USER_DOMAIN_ID": "default",
            "OS_PROJECT_DOMAIN_ID": "default",
            "OS_INTERFACE": "public",
            "OS_REGION_NAME": "RegionOne",
        }


def queue(plan: Plan, vhost: str) -> str:
    return f"rabbit://lab:{plan.secret('queue')}@{CONTROL_ADDRESS}:5672/{vhost}"


def login(plan: Plan, user: str) -> dict[str, Any]:
    return {
        "auth_type": "v3password",
        "auth_url": plan.url("keystone"),
        "username": user,
        "password": plan.secret(user),
        "project_name": "service",
        "user_domain_id": "default",
        "project_domain_id": "default",
    }


def merged(*layers: Options) -> Options:
    """Return the options of all layers, of which the later ones win."""
    groups: dict[str, dict[str, Any]] = {}
    for layer in layers:
        for group, values in layer.items():
            groups.setdefault(group, {}).update(values)
    return groups


def write_ini(path: Path, *layers: Options) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in values.items())
            for group, values in merged(*layers).items()
        )
    )
    return path
