"""A firewall driver for Neutron's agent that filters nothing and asks for hybrid plugs.

Before a live migration Nova waits until the destination's agent has wired each port.
With the userspace datapath the port's tap appears only once QEMU starts there, which is
too late. A hybrid plug has a veth pair in its place, which Nova makes beforehand.
"""

from neutron.agent.firewall import NoopFirewallDriver


class HybridPlugs(NoopFirewallDriver):  # type: ignore[misc]
    OVS_HYBRID_PLUG_REQUIRED = True
