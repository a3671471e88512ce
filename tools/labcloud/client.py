"""The lab's APIs, as its admin sees them from the machine."""

from typing import Any, Self

import requests
from keystoneauth1 import plugin, session
from keystoneauth1.identity import v3

from tools.labcloud.plan import APIS, Plan, login
from tools.labcloud.waiting import until

HOST, TASK = "OS-EXT-SRV-ATTR:host", "OS-EXT-STS:task_state"
_VERSIONS = {"compute": "2.94", "placement": "1.36", "volumev3": "3.66"}


class Client:
    def __init__(self, plan: Plan, auth: plugin.BaseAuthPlugin | None = None) -> None:
        self._urls = {APIS[api][0]: plan.url(api, inside=False) for api in plan.ports}
        direct = requests.Session()
        direct.trust_env = False
        self.session = session.Session(
            auth
            or v3.Password(
                self._urls["identity"],
                username="admin",
                password=plan.password,
                project_name="admin",
                user_domain_id="default",
                project_domain_id="default",
            ),
            session=direct,
            timeout=90,
        )

    @classmethod
    def of(cls, plan: Plan, user: str) -> Self:
        """Return a client that is logged in as one of the services' users."""
        fields = login(plan, user)
        fields["auth_url"] = plan.url("keystone", inside=False)
        del fields["auth_type"]
        return cls(plan, v3.Password(**fields))

    def call(
        self, service: str, method: str, path: str, body: Any = None, **more: Any
    ) -> Any:
        headers = more.pop("headers", {})
        if service in _VERSIONS:
            name = service.removesuffix("v3")
            headers["OpenStack-API-Version"] = f"{name} {_VERSIONS[service]}"
        response = self.session.request(
            self._urls[service] + path, method, json=body, headers=headers, **more
        )
        return response.json() if response.content else None

    def create(self, service: str, path: str, kind: str, **fields: Any) -> Any:
        return self.call(service, "POST", path, {kind: fields})[kind]

    def add_flavor(
        self, name: str, priority: int | None, vcpus: int, ram: int, disk: int = 1
    ) -> None:
        """Create a flavor whose name is also its id."""
        sizes = {"vcpus": vcpus, "ram": ram, "disk": disk}
        self.create("compute", "/flavors", "flavor", id=name, name=name, **sizes)
        if priority is not None:
            specs = {"extra_specs": {"uniserver:priority": str(priority)}}
            self.call("compute", "POST", f"/flavors/{name}/os-extra_specs", specs)

    def boot(self, flavor: str, image: str, **more: Any) -> str:
        """Request a server without waiting for it."""
        fields = {"name": flavor, "flavorRef": flavor, "imageRef": image, **more}
        fields.setdefault("networks", "none")
        made = self.create("compute", "/servers", "server", **fields)
        return str(made["id"])

    def server(self, server: str) -> dict[str, Any]:
        return dict(self.call("compute", "GET", f"/servers/{server}")["server"])

    def await_idle(self, server: str) -> dict[str, Any]:
        def poll() -> dict[str, Any] | None:
            found = self.server(server)
            return None if found[TASK] or found["status"] == "BUILD" else found

        return until(poll, f"server {server} to finish its task")

    def actions(self, server: str) -> list[str]:
        """Return the names of the server's actions, the oldest first."""
        found = self.call("compute", "GET", f"/servers/{server}/os-instance-actions")
        return [each["action"] for each in reversed(found["instanceActions"])]

    def service(self, host: str) -> dict[str, Any]:
        path = f"/os-services?host={host}&binary=nova-compute"
        return dict(self.call("compute", "GET", path)["services"][0])

    def set_service(self, host: str, **changes: Any) -> None:
        self.call("compute", "PUT", f"/os-services/{self.service(host)['id']}", changes)

    def servers_on(self, host: str) -> set[str]:
        found = self.call("compute", "GET", f"/servers?all_tenants=1&host={host}")
        return {each["id"] for each in found["servers"]}

    def allocations(self, host: str) -> dict[str, dict[str, int]]:
        """Return the host's allocations, by consumer."""
        path = f"/resource_providers/{self.provider(host)}/allocations"
        found = self.call("placement", "GET", path)["allocations"]
        return {consumer: each["resources"] for consumer, each in found.items()}

    def provider(self, host: str) -> str | None:
        found = self.call("placement", "GET", f"/resource_providers?name={host}")
        return next((each["uuid"] for each in found["resource_providers"]), None)

    def traits(self, host: str) -> set[str]:
        provider = self.provider(host)
        path = f"/resource_providers/{provider}/traits"
        return set(self.call("placement", "GET", path)["traits"]) if provider else set()
