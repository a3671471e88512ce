"""A host that is certainly dead is recovered long before it counts as silent."""

import socket
import struct

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.demo import fake_bmc
from nova_uniserver.recovery.detection.nodes import Nodes
from nova_uniserver.reporting.events import Kind

PATIENT = {"uniserver_fencing": {"silence": 3600}}


def test_a_host_whose_power_reads_off_is_evacuated_and_rejoins(open_cluster):
    cluster = open_cluster(options=PATIENT)
    server = cluster.boot(3, host="a")
    cluster.watch()
    cluster.die("a")
    (cluster.machines["a"].bmc.path / "on").unlink()
    cluster.await_event(Kind.SILENT, reason="reads_off")
    cluster.await_evacuation(server)
    assert cluster.service("a")["forced_down"]
    assert not cluster.events_of(Kind.RELEASED)
    cluster.power_on("a")
    cluster.await_rejoined("a")
    assert cluster.evacuations(server) == 1


def test_only_a_running_service_answers_through_the_queue(cluster):
    api = ComputeApi(cluster.admin.access)
    nodes = Nodes(api, cluster.admin.placement)
    nodes.refresh(cluster.machines)
    api.force_down(cluster.service("a")["id"], True)
    assert not nodes.answers_through_queue("a")
    assert nodes.answers_through_queue("b") is api.is_newer_than_ocata()


def test_a_host_whose_crash_kernel_calls_is_evacuated_with_its_power_on(
    open_cluster, tmp_path
):
    cluster = open_cluster(options=PATIENT)
    server = cluster.boot(3, host="a")
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind(("127.0.0.1", 0))
        address = free.getsockname()
    path = tmp_path / "devices.ini"
    path.write_text(
        f"[a dump]\nagent = fence_kdump\nnodename = 127.0.0.1\nipport = {address[1]}\n"
        + fake_bmc.devices(each.bmc for each in cluster.machines.values())
    )
    fencing = {"devices_file": str(path), "kdump_listen": "127.0.0.1"}
    cluster.watch({"uniserver_fencing": fencing})
    cluster.die("a")
    cluster.await_heartbeat_polls()
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(struct.pack("=II", 0x1B302A40, 1), address)
    cluster.await_event(Kind.FENCED, reason="crash_kernel_called")
    cluster.await_evacuation(server)
    assert not cluster.fences()
