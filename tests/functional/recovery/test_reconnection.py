"""An evacuation fails after it has taken a server's ports and volumes."""

import json
import threading
import uuid

import pytest
from nova import context, exception, objects
from nova.tests import fixtures
from nova.volume import cinder

from nova_uniserver.demo import endpoints
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.reporting.events import Kind
from tests.functional import releases
from tests.functional.faults import fail_while
from tests.functional.machine import MachineDriver

EGRESS = "NET_BW_EGR_KILOBIT_PER_SEC"
VOLUME = "6ca404f3-d844-4169-bb96-bc792f37de98"
ONE_TRY = {"uniserver_evacuation": {"max_attempts": 1}}


@pytest.fixture(autouse=True)
def _no_guest_starts_on_b(monkeypatch):
    spawn = MachineDriver.spawn

    def spawn_unless_on_b(driver, *args, **more):
        if driver.machine.name == "b":
            raise exception.VirtualInterfaceCreateException
        spawn(driver, *args, **more)

    monkeypatch.setattr(MachineDriver, "spawn", spawn_unless_on_b)


@pytest.fixture
def port(monkeypatch):
    """A port of Nova's fixture for Neutron, moved into the servers' project."""
    port = fixtures.NeutronFixture.port_1
    for key in ("tenant_id", "project_id"):
        monkeypatch.setitem(port, key, endpoints.ADMIN)
    return port


def boot_with(cluster, port):
    return cluster.boot(1, host="a", networks=[{"port": port["id"]}])


def add_bandwidth(cluster, host):
    """Return a new provider under the host, such as Neutron's agent reports."""
    call, provider = cluster.admin.placement.call, str(uuid.uuid4())
    (parent,) = cluster.admin.placement.find([("name", host)])
    body = {"name": f"{host}:eth0", "uuid": provider, "parent_provider_uuid": parent}
    call("POST", "/resource_providers", body)
    stock = {"resource_provider_generation": 0, "inventories": {EGRESS: {"total": 9}}}
    call("PUT", f"/resource_providers/{provider}/inventories", stock)
    return provider


def bindings(server, key="host_id"):
    found = releases.NETWORK_API().list_ports(
        context.get_admin_context(), device_id=server
    )
    return [port[f"binding:{key}"] for port in found["ports"]]


def at_each_start(monkeypatch, look):
    """Return what the look finds each time that a guest is powered on."""
    power_on, seen = MachineDriver.power_on, []

    def looking(driver, context, instance, *args, **more):
        seen.append(look(instance.uuid))
        power_on(driver, context, instance, *args, **more)

    monkeypatch.setattr(MachineDriver, "power_on", looking)
    return seen


def fail_to_evacuate(cluster, server):
    cluster.watch()
    cluster.die("a")
    cluster.await_event(Kind.STRANDED, reason="too_many_failures", server=server)


@releases.PORT_RESOURCES
def test_its_ports_come_home_before_it_starts_even_if_neutron_is_away(
    open_cluster, monkeypatch, port
):
    cluster, outage = open_cluster(2, ONE_TRY), threading.Event()
    server = boot_with(cluster, port)
    fail_to_evacuate(cluster, server)
    assert bindings(server) == ["b"]
    seen = at_each_start(monkeypatch, bindings)
    fail_while(
        monkeypatch, outage, releases.NETWORK_API, "setup_instance_network_on_host"
    )

    outage.set()
    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert not seen
    cluster.await_event(
        Kind.STRANDED, reason="start_postponed", server=server, host="a"
    )
    # The successor of a killed service goes on.
    cluster.restart("a", cleanly=False)
    outage.clear()
    wait_until(lambda: cluster.copies(server), "its start")
    assert seen == [["a"]]


@releases.PORT_RESOURCES
def test_a_port_with_a_minimum_bandwidth_comes_home(open_cluster, monkeypatch, port):
    request = {"resources": {EGRESS: 1}, "required": []}
    monkeypatch.setitem(port, "resource_request", request)
    cluster = open_cluster(2, ONE_TRY)
    home, away = (add_bandwidth(cluster, host) for host in "ab")
    server = boot_with(cluster, port)
    fail_to_evacuate(cluster, server)
    assert bindings(server, "profile") == [{"allocation": away}]

    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert bindings(server, "profile") == [{"allocation": home}]
    assert cluster.copies(server) == ["a"]


@releases.PORT_RESOURCES
def test_its_owner_starts_it_at_home(open_cluster, monkeypatch, port):
    cluster, outage = open_cluster(2), threading.Event()
    server = boot_with(cluster, port)
    cluster.machines["a"].lose_guests()
    cluster.set_service("a", forced_down=True)
    cluster.admin.act(server, "evacuate", {})
    cluster.await_server(server, "ERROR")
    cluster.set_service("a", forced_down=False)
    fail_while(
        monkeypatch, outage, releases.NETWORK_API, "setup_instance_network_on_host"
    )

    outage.set()
    cluster.admin.act(server, "reboot", {"type": "HARD"})
    assert cluster.admin.await_idle(server)["status"] == "ERROR"
    outage.clear()
    cluster.admin.act(server, "reboot", {"type": "HARD"})
    cluster.await_server(server, "ACTIVE")
    assert bindings(server) == ["a"]


@releases.PORT_RESOURCES
def test_its_ports_follow_it_to_a_third_host(open_cluster, port):
    cluster = open_cluster(2, ONE_TRY)
    server = boot_with(cluster, port)
    fail_to_evacuate(cluster, server)
    cluster.add("c")
    cluster.admin.act(server, "evacuate", {"host": "c"})
    assert cluster.await_evacuation(server) == "c"
    assert bindings(server) == ["c"]


@releases.PORT_RESOURCES
@pytest.mark.parametrize("host", "ac")
def test_an_sriov_port_gets_the_device_of_the_host_where_it_starts(
    open_cluster, monkeypatch, port, host
):
    slots = {name: f"0000:0{name}:00.1" for name in "abc"}
    resources = MachineDriver.get_available_resource

    def with_a_device(driver, node):
        device = {
            "address": slots[node],
            "vendor_id": "8086",
            "product_id": "1520",
            "dev_type": "type-VF",
            "parent_addr": f"0000:0{node}:00.0",
            "numa_node": 0,
            "label": "card",
        }
        devices = {"pci_passthrough_devices": json.dumps([device])}
        return resources(driver, node) | devices

    monkeypatch.setattr(MachineDriver, "get_available_resource", with_a_device)
    monkeypatch.setitem(port, "binding:vnic_type", "direct")
    network = fixtures.NeutronFixture.network_1
    monkeypatch.setitem(network, "provider:physical_network", "physnet")
    spec = {"vendor_id": "8086", "product_id": "1520", "physical_network": "physnet"}
    cluster = open_cluster(2, ONE_TRY | {"pci": {"device_spec": [json.dumps(spec)]}})
    server = boot_with(cluster, port)
    fail_to_evacuate(cluster, server)
    assert bindings(server, "profile")[0]["pci_slot"] == slots["b"]

    if host == "a":
        cluster.power_on("a")
        cluster.await_rejoined("a")
    else:
        cluster.add("c")
        cluster.admin.act(server, "evacuate", {"host": "c"})
        wait_until(lambda: cluster.statuses(server)[1] in ("done", "failed"), "its end")
    assert cluster.copies(server) == [host]
    assert bindings(server, "profile")[0]["pci_slot"] == slots[host]


@releases.PORT_RESOURCES
def test_its_volume_is_attached_at_home_again_and_only_once(open_cluster, monkeypatch):
    cluster, hosts = open_cluster(2, ONE_TRY), {}
    update = cinder.API.attachment_update.side_effect

    def note_host(context, attachment, connector, *args):
        hosts[attachment] = connector["host"]
        return update(context, attachment, connector, *args)

    def attached(server):
        (volume,) = [
            each
            for each in objects.BlockDeviceMappingList.get_by_instance_uuid(
                context.get_admin_context(), server
            )
            if each.is_volume
        ]
        assert volume.attachment_id in volume.connection_info
        return hosts[volume.attachment_id]

    monkeypatch.setattr(cinder.API.attachment_update, "side_effect", note_host)
    monkeypatch.setattr(
        MachineDriver, "get_volume_connector", lambda d, _: {"host": d.machine.name}
    )
    mapping = {"uuid": VOLUME, "source_type": "volume", "destination_type": "volume"}
    mapping |= {"boot_index": 0}
    server = cluster.boot(1, host="a", imageRef="", block_device_mapping_v2=[mapping])
    fail_to_evacuate(cluster, server)
    assert attached(server) == "b"
    seen = at_each_start(monkeypatch, attached)

    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert seen == ["a"]
    cluster.admin.act(server, "os-stop")
    cluster.await_server(server, "SHUTOFF")
    cluster.admin.act(server, "os-start")
    cluster.await_server(server, "ACTIVE")
    assert list(hosts.values()) == ["a", "b", "a"]
