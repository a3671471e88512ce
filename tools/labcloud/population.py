"""What a new lab is filled with: users, a catalog, images and flavors."""

import json

from keystoneauth1.identity import v3

from tools.labcloud import configs, guest
from tools.labcloud.client import Client
from tools.labcloud.plan import APIS, ROOT, Plan

ACCESS_RULES = ROOT / "etc/nova/nova-uniserver-access-rules.json"
IMAGES = ("counter", "counter-2")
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
        password = configs.login(plan, name)["password"]
        user = admin.create("identity", "/users", "user", name=name, password=password)
        for role in wanted:
            path = f"/projects/{project}/users/{user['id']}/roles/{roles[role]}"
            admin.call("identity", "PUT", path)
    for api, (kind, _) in APIS.items():
        if api != "keystone":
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
    plan.credential = _host_credential(plan)


def _host_credential(plan: Plan) -> list[str]:
    login = configs.login(plan, "uniserver")
    del login["auth_type"]
    login["auth_url"] = plan.url("keystone", inside=False)
    ours = Client(plan, v3.Password(**login))
    made = ours.create(
        "identity",
        f"/users/{ours.session.get_user_id()}/application_credentials",
        "application_credential",
        name="hosts",
        access_rules=json.loads(ACCESS_RULES.read_text()),
    )
    return [made["id"], made["secret"]]


def add_images_and_flavors(plan: Plan) -> None:
    admin = Client(plan)
    formats = {"disk_format": "raw", "container_format": "bare", "visibility": "public"}
    for name in IMAGES:
        image = admin.call("image", "POST", "/v2/images", {"name": name, **formats})
        admin.call(
            "image",
            "PUT",
            f"/v2/images/{image['id']}/file",
            data=guest.image(),
            headers={"Content-Type": "application/octet-stream"},
        )
    for name, (priority, ram) in FLAVORS.items():
        admin.add_flavor(name, priority, 1, ram)


def image_ids(admin: Client) -> list[str]:
    found = admin.call("image", "GET", "/v2/images?visibility=public")["images"]
    return [next(each["id"] for each in found if each["name"] == n) for n in IMAGES]
