"""Cinder and Neutron with the rules of the real ones that Nova's fixtures lack."""

import contextlib
import dataclasses
import itertools
import threading
import types
import urllib.parse
import uuid

import webob
import webob.dec
import webob.exc
from cinderclient import exceptions as cinder_errors
from neutronclient.common import exceptions as neutron_errors
from nova import context, exception, objects
from nova.tests import fixtures
from nova.volume import cinder
from wsgi_intercept import interceptor

from nova_uniserver.demo import endpoints
from nova_uniserver.demo.client import IMAGE
from nova_uniserver.demo.waiting import wait_until
from tests.functional.machine import MachineDriver

ENDPOINT = "http://volume.invalid:80/v3"


@dataclasses.dataclass
class Attachment:
    id: str
    volume: str
    server: str
    status: str = "reserved"
    host: str | None = None
    since: str = ""

    def connection(self):
        data = {"attachment": self.id, "host": self.host}
        return {"driver_volume_type": "iscsi", "data": data} if self.host else {}


def mappings(server):
    admin = context.get_admin_context()
    found = objects.BlockDeviceMappingList.get_by_instance_uuid(admin, server)
    return [each for each in found if each.is_volume]


class Cinder:
    """Its backend exports a volume once for each host. No host has a login for it."""

    def __init__(self):
        self.attachments, self.exports, self.calls = {}, set(), []
        self.multiattach = set()
        #: The error of each call while it is down.
        self.outage = None
        self._clock = itertools.count()

    def install(self, monkeypatch):
        for name in ("create", "update", "complete", "delete", "get"):
            call = self._for_nova(getattr(self, f"_{name}"))
            monkeypatch.setattr(cinder.API, f"attachment_{name}", staticmethod(call))
        get = self._for_nova(lambda path: (None, self._read(path)))

        def client(context, *args, **more):
            http = types.SimpleNamespace(get=lambda path: get(context, path))
            return types.SimpleNamespace(client=http)

        monkeypatch.setattr(cinder, "cinderclient", client)

    def go_down(self, error=None):
        self.outage = error or exception.CinderConnectionFailed(reason="it is down")

    def come_back(self):
        self.outage = None

    def of(self, server):
        return [
            each for each in list(self.attachments.values()) if each.server == server
        ]

    def leave(self, server, host, status="attached"):
        """Add an attachment, as a move that broke off does."""
        made = self._create(mappings(server)[0].volume_id, server, {"host": host})
        self.attachments[made["id"]].status = status
        return made["id"]

    def _for_nova(self, function):
        def call(context, *args, **more):
            self.calls.append(function.__name__)
            if not context.user_id:
                raise cinder_errors.Unauthorized(401)
            if self.outage:
                raise self.outage
            return function(*args, **more)

        return call

    def _of_volume(self, volume):
        return [a for a in list(self.attachments.values()) if a.volume == volume]

    def _find(self, attachment):
        if attachment not in self.attachments:
            raise exception.VolumeAttachmentNotFound(attachment_id=attachment)
        return self.attachments[attachment]

    def _create(self, volume, server, connector=None, mountpoint=None):
        if any(each.status == "attaching" for each in self._of_volume(volume)):
            raise exception.InvalidInput(reason="the current status is attaching")
        made = Attachment(str(uuid.uuid4()), volume, server)
        self.attachments[made.id] = made
        return self._connect(made, connector) if connector else self._get(made.id)

    def _update(self, attachment, connector, mountpoint=None):
        found = self._find(attachment)
        all_of_them = self._of_volume(found.volume)
        single = found.volume not in self.multiattach
        if single and len(all_of_them) > 1 and any(each.host for each in all_of_them):
            raise cinder_errors.ClientException(409, "duplicate connectors detected")
        return self._connect(found, connector)

    def _connect(self, attachment, connector):
        attachment.status, attachment.host = "attaching", connector["host"]
        attachment.since = f"{next(self._clock):09}"
        self.exports.add((attachment.volume, attachment.host))
        return self._get(attachment.id)

    def _complete(self, attachment):
        self._find(attachment).status = "attached"

    def _get(self, attachment):
        return {
            "id": attachment,
            "connection_info": self._find(attachment).connection(),
        }

    def _delete(self, attachment):
        if gone := self.attachments.pop(attachment, None):
            self.exports.discard((gone.volume, gone.host))

    def _read(self, path):
        url = urllib.parse.urlsplit(path)
        if url.path.startswith("/volumes/"):
            shown = [
                {"attachment_id": each.id, "host_name": each.host}
                for each in self._of_volume(url.path.rpartition("/")[2])
                if each.status == "attached"
            ]
            return {"volume": {"attachments": shown}}
        query = dict(urllib.parse.parse_qsl(url.query))
        views = [
            {
                "id": each.id,
                "status": each.status,
                "instance": each.server,
                "volume_id": each.volume,
                "attached_at": each.since,
                "connection_info": each.connection(),
            }
            for each in self.of(query["instance_id"])
        ]
        return {"attachments": views}

    def answer(self, request):
        """Answer the recovery service, which sends no service token."""
        self.calls.append(request.method)
        path = request.path_qs.removeprefix("/v3")
        if self.outage:
            return webob.exc.HTTPServiceUnavailable()
        if path.startswith("/attachments"):
            versions = request.headers["OpenStack-API-Version"].split(", ")
            assert "volume 3.44" in versions
        if request.method == "GET":
            hidden = path.startswith("/attachments") and "all_tenants" not in path
            return webob.Response(
                json={"attachments": []} if hidden else self._read(path)
            )
        if not (found := self.attachments.get(path.rpartition("/")[2])):
            return webob.exc.HTTPNotFound()
        if found.id in {each.attachment_id for each in mappings(found.server)}:
            return webob.exc.HTTPConflict()
        self._delete(found.id)
        return webob.Response(json={"attachments": []})


class Neutron:
    """A port has at most one binding for a host, and an update moves the active one."""

    def __init__(self):
        self.outage, self.calls = threading.Event(), []
        #: By port, its bindings as the agents know them. They hear of no deletion.
        self.cached = {}

    def install(self, monkeypatch, fixture):
        self.fixture = fixture
        create, update = fixture.create_port_binding, fixture.update_port

        def create_once(port, body):
            bindings = fixture._port_bindings[port]
            if body["binding"]["host"] in bindings:
                raise neutron_errors.NeutronClientException(status_code=409)
            made = create(port, body)
            if "ACTIVE" not in self.bindings(port).values():
                made["binding"]["status"] = "ACTIVE"
            self.cached[port] = self.bindings(port)
            return made

        def move_active(port, body):
            host, before = body["port"].get("binding:host_id"), self.bindings(port)
            if before.get(host) == "INACTIVE":
                raise neutron_errors.NeutronClientException(status_code=500)
            changed = update(port, body)
            for old, status in before.items():
                if host and old != host and status == "ACTIVE":
                    del fixture._port_bindings[port][old]
            self.cached[port] = self.bindings(port)
            return changed

        fixture.create_port_binding, fixture.update_port = create_once, move_active
        for name in (
            *("create_port_binding", "delete_port_binding", "activate_port_binding"),
            *("show_port_binding", "list_port_bindings"),
            *("list_ports", "show_port", "update_port"),
        ):
            monkeypatch.setattr(fixture, name, self._unless_down(name))

    def _unless_down(self, name):
        real = getattr(self.fixture, name)

        def call(*args, **more):
            self.calls.append(name)
            if self.outage.is_set():
                raise neutron_errors.ServiceUnavailable
            return real(*args, **more)

        return call

    def bindings(self, port):
        found = list(self.fixture._port_bindings[port].items())
        return {host: each["status"] for host, each in found}

    def migrating_to(self, port):
        shown = fixtures.NeutronFixture.show_port(self.fixture, port)["port"]
        return (shown.get("binding:profile") or {}).get("migrating_to")


class Backends:
    """Both, for one cloud, with a server that has a volume and a port."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.cinder, self.neutron = Cinder(), Neutron()
        port = fixtures.NeutronFixture.port_1
        self.port = port["id"]
        for key in ("tenant_id", "project_id"):
            monkeypatch.setitem(port, key, endpoints.ADMIN)
        monkeypatch.setitem(endpoints.ENDPOINTS, "block-storage", ENDPOINT)
        monkeypatch.setattr(
            MachineDriver, "get_volume_connector", lambda d, _: {"host": d.machine.name}
        )
        app = webob.dec.wsgify(lambda request: self.cinder.answer(request))
        door = interceptor.RequestsInterceptor(lambda: app, url=ENDPOINT)
        door.prefix = door.script_name = ""
        self._door = door

    def serve(self, site):
        """Take the place of the cloud's fixtures until that cloud is closed."""
        self.site = site
        patch = site._stack.enter_context(self._monkeypatch.context())
        site._stack.enter_context(self._door)
        self.cinder.install(patch)
        self.neutron.install(patch, site._nova.neutron)
        site._stack.callback(self.cinder.come_back)
        site._stack.callback(self.neutron.outage.clear)
        return site

    def boot(self, priority=3, *, root=True, **more):
        """Boot a server from a volume, or from an image with a volume beside it."""
        disk = {"source_type": "volume", "destination_type": "volume"}
        disk |= {"uuid": str(uuid.uuid4()), "boot_index": 0 if root else -1}
        image = {"source_type": "image", "destination_type": "local"}
        disks = [disk] if root else [image | {"uuid": IMAGE, "boot_index": 0}, disk]
        more |= {"imageRef": ""} if root else {}
        more.setdefault("networks", [{"port": self.port}])
        return self.site.boot(priority, block_device_mapping_v2=disks, **more)

    def state(self, server):
        (mapping,) = mappings(server)
        return {
            "attachments": [
                (each.host, each.status, each.id == mapping.attachment_id)
                for each in self.cinder.of(server)
            ],
            "exports": {
                h for v, h in set(self.cinder.exports) if v == mapping.volume_id
            },
            "connection": mapping.attachment_id in mapping.connection_info,
            "bindings": self.neutron.bindings(self.port),
            "cached_bindings": self.neutron.cached.get(self.port),
            "migrating_to": self.neutron.migrating_to(self.port),
            "guests": self.site.running_on(server),
        }

    def await_only_on(self, server, host):
        wanted = {
            "attachments": [(host, "attached", True)],
            "exports": {host},
            "connection": True,
            "bindings": {host: "ACTIVE"},
            "cached_bindings": {host: "ACTIVE"},
            "migrating_to": None,
            "guests": [host],
        }

        def reached():
            return self.state(server) == wanted and self.site.status(server) == "ACTIVE"

        with contextlib.suppress(TimeoutError):
            wait_until(reached, "the server's connections", 40)
        assert self.state(server) == wanted, (self.state(server), self.site.story())
        assert self.site.admin.await_idle(server)["status"] == "ACTIVE"
        assert self.site.host(server) == host
