"""The lab's networks. Each is a bridge on the control node, cabled to every host."""

import dataclasses

from tools.labcloud.node import Node
from tools.labcloud.plan import CONTROL, NETWORK, STORAGE_NETWORK, Plan


@dataclasses.dataclass(frozen=True)
class Switch:
    bridge: str
    #: A host's interface to this network is eth0, eth1 or eth2.
    number: int
    #: The first three bytes of its addresses.
    network: str

    @property
    def interface(self) -> str:
        return f"eth{self.number}"

    def port(self, host: str) -> str:
        """Return the name of the control node's end of the host's cable."""
        return f"{host}-{self.number}"

    def create(self) -> None:
        control, address = Node(CONTROL), f"{self.network}.1"
        mac = self._mac(address)
        control.ip("link", "add", self.bridge, "address", mac, "type", "bridge")
        control.ip("address", "add", f"{address}/24", "dev", self.bridge)
        control.ip("link", "set", self.bridge, "up")

    def plug(self, plan: Plan, host: Node) -> None:
        """Give a host that has just powered on its cable and its address."""
        address = plan.address(host.name, self.network)
        # The cable of its last boot lasts until the kernel has freed that namespace.
        self.unplug(host.name)
        peer = ["name", self.interface, "address", self._mac(address)]
        cable = ["type", "veth", "peer", *peer, "netns", str(host.pid)]
        Node(CONTROL).ip("link", "add", self.port(host.name), *cable)
        self.connect(host.name)
        if self is not GUESTS:
            host.ip("address", "add", f"{address}/24", "dev", self.interface)
        host.ip("link", "set", self.interface, "up")

    def unplug(self, host: str) -> None:
        """Remove the host's cable, if it has one."""
        Node(CONTROL).output(["ip", "link", "delete", self.port(host)])

    def disconnect(self, host: str) -> None:
        """Drop the host's packets in both directions. Its link stays up."""
        Node(CONTROL).ip("link", "set", self.port(host), "nomaster")

    def connect(self, host: str) -> None:
        Node(CONTROL).ip("link", "set", self.port(host), "master", self.bridge, "up")

    def _mac(self, address: str) -> str:
        """Return a fixed hardware address, so that nobody has to learn a new one."""
        return f"02:00:00:00:{self.number:02x}:{int(address.rpartition('.')[2]):02x}"


MANAGEMENT = Switch("management", 0, NETWORK)
# Reserved for documentation, like the other two.
GUESTS = Switch("guests", 1, "198.51.100")
STORAGE = Switch("storage", 2, STORAGE_NETWORK)


def of(plan: Plan) -> tuple[Switch, ...]:
    return (MANAGEMENT, STORAGE, GUESTS) if plan.ceph else (MANAGEMENT, STORAGE)
