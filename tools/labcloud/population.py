"""What a new lab is filled with: users, a catalog, images, flavors and a network."""

from typing import Any

from tools.labcloud import guest
from tools.labcloud.ceph_profile import network
from tools.labcloud.client import Client
from tools.labcloud.linux_guest import image as linux_image
from tools.labcloud.plan import APIS, Plan, login
from tools.labcloud.switches import GUESTS

IMAGES = ("counter", "counter-2")
LINUX_IMAGES = ("linux", "linux-2")
NETWORK, MULTIATTACH, ENCRYPTED = "guests", "multiattach", "encrypted"
#: The MiB that the Ceph profile adds to each flavor, for Linux.
_LINUX_RAM = 128
#: The priority and the MiB of memory, by name, which is also the id.
FLAVORS = {
    "small": (None, 64),
    "medium": (None, 96),
    **{f"priority-{number}": (number, 64) for number in range(4)},
}
# The hosts' own user for placement and Neutron is no admin.
_ROLES = {"nova": ("admin", "service"), "host": ("service",), "uniserver": ("admin",)}


def add_identities(plan: Plan) -> None:
    admin = Client(plan)
    project = admin.create("identity", "/projects", "project", name="service")["id"]
    roles = {
        r["name"]: r["id"] for r in admin.call("identity", "GET", "/roles")["roles"]
    }
    for name, wanted in _ROLES.items():
        password = login(plan, name)["password"]
        user = admin.create("identity", "/users", "user", name=name, password=password)
        for role in wanted:
            path = f"/projects/{project}/users/{user['id']}/roles/{roles[role]}"
            admin.call("identity", "PUT", path)
    for api in plan.ports:
        if api != "keystone":
            kind = APIS[api][0]
            service = admin.create(
                "identity", "/services", "service", type=kind, name=api
            )
            for interface in ("public", "internal"):
                admin.create(
                    "identity",
                    "/endpoints",
                    "endpoint",
                    service_id=service["id"],
                    region_id="RegionOne",
                    interface=interface,
                    url=plan.url(api, inside=interface == "internal"),
                )


def add_resources(plan: Plan) -> None:
    admin = Client(plan)
    if plan.ceph:
        disk = linux_image.build().read_bytes()
        for name in LINUX_IMAGES:
            _add_image(admin, name, disk, hw_qemu_guest_agent="yes")
        _add_network(admin)
        _add_volume_types(admin)
    else:
        for name in IMAGES:
            _add_image(admin, name, guest.image())
    for name, (priority, ram) in FLAVORS.items():
        admin.add_flavor(name, priority, 1, ram + (_LINUX_RAM if plan.ceph else 0))


def _add_image(admin: Client, name: str, disk: bytes, **properties: str) -> None:
    formats = {"disk_format": "raw", "container_format": "bare", "visibility": "public"}
    fields = {"name": name, **formats, **properties}
    image = admin.call("image", "POST", "/v2/images", fields)
    admin.call(
        "image",
        "PUT",
        f"/v2/images/{image['id']}/file",
        data=disk,
        headers={"Content-Type": "application/octet-stream"},
    )


def _add_network(admin: Client) -> None:
    def create(kind: str, **fields: Any) -> Any:
        return admin.create("network", f"/v2.0/{kind}s", kind, **fields)

    provider = {
        "provider:network_type": "flat",
        "provider:physical_network": network.PHYSICAL_NETWORK,
    }
    made = create("network", name=NETWORK, shared=True, **provider)
    create("subnet", network_id=made["id"], ip_version=4, cidr=f"{GUESTS.network}.0/24")


def _add_volume_types(admin: Client) -> None:
    def create(name: str, **specs: str) -> Any:
        return admin.create(
            "volumev3", "/types", "volume_type", name=name, extra_specs=specs
        )

    create(MULTIATTACH, multiattach="<is> True")
    admin.create(
        "volumev3",
        f"/types/{create(ENCRYPTED)['id']}/encryption",
        "encryption",
        provider="luks",
        cipher="aes-xts-plain64",
        key_size=256,
        control_location="front-end",
    )


def image_ids(admin: Client) -> list[str]:
    """Return the ids of the lab's two images, which hold the same guest."""
    found = admin.call("image", "GET", "/v2/images?visibility=public")["images"]
    ids = {each["name"]: each["id"] for each in found}
    return [ids[name] for name in (*IMAGES, *LINUX_IMAGES) if name in ids]


def network_id(admin: Client) -> str:
    found = admin.call("network", "GET", f"/v2.0/networks?name={NETWORK}")
    return str(found["networks"][0]["id"])
