"""The fixtures of the embedded cloud, for Ocata, which has placement inside it."""

import types
from collections.abc import Mapping
from typing import Any

import fixtures
from nova import context, objects, service, test
from nova.api import auth, compute_req_id
from nova.api.openstack import FaultWrapper, urlmap
from nova.api.openstack.compute import APIRouterV21
from nova.api.openstack.placement import deploy
from nova.compute import power_state
from nova.scheduler import host_manager
from nova.tests.unit import policy_fixture
from nova.tests.unit.image import fake as fake_images
from nova.virt import fake
from oslo_config import cfg

from nova_uniserver.compat import cells, embedded

_HINT = "first_host"


def creation(body: Mapping[str, Any]) -> Mapping[str, Any]:
    """Translate a request for a server or a group. A host becomes a filter's hint."""
    if "server_group" in body:
        group = dict(body["server_group"])
        return {"server_group": group | {"policies": [group.pop("policy")]}}
    server, hints = dict(body["server"]), dict(body["os:scheduler_hints"])
    if "host" in server:
        hints[_HINT] = server.pop("host")
    return {"server": server, "os:scheduler_hints": hints}


class NovaFixtures(test.TestCase):
    def load_apis(self, session: Any) -> tuple[Any, Any]:
        """Return compute and placement. Nova reaches placement with this session."""
        self.useFixture(policy_fixture.RealPolicyFixture())
        glance = fake_images.stub_out_image_service(self)
        self.images, create = glance.images, glance.create

        def create_as_glance(context: Any, image: Any, data: Any = None) -> Any:
            image["min_disk"] = int(image.get("min_disk") or 0)
            image.setdefault("properties", {}).setdefault("owner", context.project_id)
            return create(context, image, data)

        self.useFixture(fixtures.MockPatchObject(glance, "create", create_as_glance))
        self.addCleanup(fake_images.FakeImageService_reset)
        self.addCleanup(fake.restore_nodes)
        self.flags(auth_strategy="keystone", group="api")
        self.flags(os_interface="public", group="placement")
        loading = types.SimpleNamespace(
            load_auth_from_conf_options=lambda *args: None,
            load_session_from_conf_options=lambda *args, **more: session,
        )
        self.stub_out("nova.scheduler.client.report.keystone", loading)
        self._add_filter()
        with fixtures.MonkeyPatch(
            "keystonemiddleware.auth_token.filter_factory",
            lambda *args, **kwargs: lambda app: app,
        ):
            placement = deploy.loadapp(cfg.CONF)
        compute = urlmap.URLMap()
        compute["/v2.1"] = compute_req_id.ComputeReqIdMiddleware(
            FaultWrapper(auth.NovaKeystoneContext(APIRouterV21()))
        )
        return compute, placement

    def start_service(self, name: str, host: str = "", cell: str = "") -> Any:
        """Start a service. Unlike Nova's method, this can restart a host."""
        started = service.Service.create(host=host or name, binary=f"nova-{name}")
        started.start()
        self.addCleanup(started.stop)
        if cell and host not in self.host_mappings:
            self.host_mappings[host] = objects.HostMapping(
                context.get_admin_context(),
                host=host,
                cell_mapping=self.cell_mappings[cell],
            )
            self.host_mappings[host].create()
            # A migration's check takes this for the name of a host.
            self.flags(host=host)
        return started

    def _add_filter(self) -> None:
        """Add a filter for the hint first_host to the configured filters."""
        stock = host_manager.HostManager.get_filtered_hosts

        def first_host(hosts: Any, states: Any, spec: Any, index: int = 0) -> Any:
            wanted = spec.get_scheduler_hint(_HINT)
            if wanted and not cells.of(spec):
                states = [each for each in states if each.host == wanted]
            return stock(hosts, states, spec, index)

        self.patch(host_manager.HostManager, "get_filtered_hosts", first_host)


class FakeDriver(fake.FakeDriver):
    """Nova's fake driver, with its own node and guests that stop, start and arrive."""

    def name_node(self, name: str) -> None:
        self._nodes = [name]
        fake.set_nodes([*(fake._FAKE_NODES or ()), name])
        self.host_status_base["disk_available_least"] = None

    def get_available_nodes(self, refresh: bool = False) -> list[str]:
        return list(self._nodes)

    def power_on(self, context: Any, instance: Any, *_: Any, **more: Any) -> None:
        self.instances[instance.uuid].state = power_state.RUNNING

    def power_off(self, instance: Any, *_: Any, **more: Any) -> None:
        if instance.uuid in self.instances:
            self.instances[instance.uuid].state = power_state.SHUTDOWN

    def reboot(self, context: Any, instance: Any, *_: Any, **more: Any) -> None:
        self.power_on(context, instance)

    def post_live_migration_at_destination(
        self, context: Any, instance: Any, *_: Any, **more: Any
    ) -> None:
        self.spawn(context, instance, None, None, None)

    def finish_migration(
        self, context: Any, migration: Any, instance: Any, *_: Any, **more: Any
    ) -> None:
        self.spawn(context, instance, None, None, None)

    def confirm_migration(
        self, context: Any, migration: Any, instance: Any, *_: Any
    ) -> None:
        self.destroy(context, instance, None)


def install() -> None:
    """Replace the newer releases' fixtures. Call it before the cloud is imported."""
    embedded.NovaFixtures, embedded.FakeDriver = NovaFixtures, FakeDriver
    embedded.creation = creation
