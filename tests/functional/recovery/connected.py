"""A server with a port and a volume, and where Neutron and Cinder have them."""

from nova import context
from nova.tests import fixtures
from nova.volume import cinder

from nova_uniserver.demo import endpoints
from nova_uniserver.demo.client import IMAGE
from tests.functional import releases
from tests.functional.machine import MachineDriver

VOLUME = "6ca404f3-d844-4169-bb96-bc792f37de98"
PORT = fixtures.NeutronFixture.port_1


def prepare(monkeypatch):
    """Call it before the cloud starts, which copies the port."""
    for key in ("tenant_id", "project_id"):
        monkeypatch.setitem(PORT, key, endpoints.ADMIN)
    monkeypatch.setattr(
        MachineDriver, "get_volume_connector", lambda d, _: {"host": d.machine.name}
    )


def boot(cluster):
    """Boot a server on host a, with a root disk from an image and a volume."""
    mapping = {"uuid": VOLUME, "source_type": "volume", "destination_type": "volume"}
    root = {"uuid": IMAGE, "source_type": "image", "destination_type": "local"}
    disks = [root | {"boot_index": 0}, mapping]
    networks = [{"port": PORT["id"]}]
    return cluster.boot(1, host="a", networks=networks, block_device_mapping_v2=disks)


def hosts(server):
    """Return the hosts of its port, and those of its volume's attachments."""
    admin = context.get_admin_context()
    ports = releases.NETWORK_API().list_ports(admin, device_id=server)["ports"]
    fixture = cinder.API.attachment_get.side_effect.__self__
    attachments = fixture.volume_to_attachment[VOLUME].values()
    return (
        [each["binding:host_id"] for each in ports],
        [(each["connector"] or {}).get("host") for each in attachments],
    )
