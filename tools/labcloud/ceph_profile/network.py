"""The guests' network: Open vSwitch with its agent on each host.

The datapath runs in userspace, so it needs no kernel module. The control node has an
address in this network, from which it pings the guests. Nothing is routed.
"""

from tools.labcloud.node import Node
from tools.labcloud.plan import BIN, CONTROL, Plan, queue, write_ini
from tools.labcloud.switches import GUESTS

PHYSICAL_NETWORK = "lab"
AGENT = "neutron-agent"
_HOST_BRIDGE = "br-guests"


def start_open_vswitch(host: Node) -> None:
    host.run(["mkdir", "-p", "/run/openvswitch"])
    # As on a real host, the ports of the last boot are still in the database.
    database = host.home / "openvswitch.db"
    if not database.exists():
        host.run(["ovsdb-tool", "create", database])
    remotes = [
        "--remote=punix:/run/openvswitch/db.sock",
        "--remote=ptcp:6640:127.0.0.1",
    ]
    host.spawn("ovsdb", ["ovsdb-server", database, *remotes])
    host.await_service("ovsdb", lambda: host.listens(6640))
    # Without this, pings pass but TCP times out.
    offload = "other_config:userspace-tso-enable=true"
    host.run(
        ["ovs-vsctl", "--no-wait", "init", "--", "set", "Open_vSwitch", ".", offload]
    )
    host.spawn("vswitchd", ["ovs-vswitchd", "--pidfile"])
    host.run(
        [
            *("ovs-vsctl", "--timeout=60", "--may-exist", "add-br", _HOST_BRIDGE),
            *("--", "set", "Bridge", _HOST_BRIDGE, "datapath_type=netdev"),
            *("--", "--may-exist", "add-port", _HOST_BRIDGE, GUESTS.interface),
        ]
    )


def start_agent(plan: Plan, host: Node) -> None:
    helper = {"helper_command": BIN / "privsep-helper"}
    config = write_ini(
        host.home / "neutron.conf",
        {
            "DEFAULT": {
                "host": host.name,
                "transport_url": queue(plan, "top"),
                "state_path": "/run/neutron",
            },
            "oslo_concurrency": {"lock_path": "/run/lock"},
            # The agent answers DHCP itself, which saves a DHCP agent.
            "agent": {
                "extensions": "dhcp",
                "root_helper": "env",
            },
            "dhcp": {"enable_ipv6": False},
            "ovs": {
                "datapath_type": "netdev",
                "bridge_mappings": f"{PHYSICAL_NETWORK}:{_HOST_BRIDGE}",
            },
            "securitygroup": {"firewall_driver": f"{__package__}.firewall.HybridPlugs"},
            **dict.fromkeys(("privsep", "privsep_link", "privsep_namespace"), helper),
        },
    )
    command = ["neutron-openvswitch-agent", f"--config-file={config}"]
    host.start_until_logged(AGENT, command, rb"Agent rpc_loop - iteration:0 completed")


def answers(address: str, seconds: float = 1) -> bool:
    """Return whether a guest answers a ping."""
    ping = ["ping", "-q", "-n", "-c1", f"-W{seconds}", "-I", GUESTS.bridge, address]
    return Node(CONTROL).output(ping) is not None
