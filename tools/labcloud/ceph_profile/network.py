"""The guests' network: a second switch, and Open vSwitch with its agent on each host.

The datapath runs in userspace, so it needs no kernel module. The control node has an
address in this network, from which it pings the guests. Nothing is routed.
"""

from tools.labcloud.node import Node
from tools.labcloud.plan import BIN, CONTROL, Plan, queue, write_ini

BRIDGE = "guests"
#: Reserved for documentation, and known only inside the lab's namespaces.
NETWORK = "198.51.100"
PHYSICAL_NETWORK = "lab"
AGENT = "neutron-agent"
_HOST_BRIDGE = "br-guests"


def create_switch(control: Node) -> None:
    control.ip("link", "add", BRIDGE, "address", "02:00:00:00:01:01", "type", "bridge")
    control.ip("address", "add", f"{NETWORK}.1/24", "dev", BRIDGE)
    control.ip("link", "set", BRIDGE, "up")


def cable(host: str) -> str:
    """Return the name of the host's port on the guests' switch."""
    return f"{host}-g"


def start_open_vswitch(host: Node) -> None:
    switch, port = Node(CONTROL), cable(host.name)
    # The cable of the host's last boot lasts until the kernel has freed its namespace.
    switch.output(["ip", "link", "delete", port])
    peer = ["peer", "name", "eth1", "netns", str(host.pid)]
    switch.ip("link", "add", port, "type", "veth", *peer)
    switch.ip("link", "set", port, "master", BRIDGE, "up")
    host.ip("link", "set", "eth1", "up")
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
            *("--", "--may-exist", "add-port", _HOST_BRIDGE, "eth1"),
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
    ping = ["ping", "-q", "-n", "-c1", f"-W{seconds}", "-I", BRIDGE, address]
    return Node(CONTROL).output(ping) is not None
