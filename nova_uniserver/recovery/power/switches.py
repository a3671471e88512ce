"""Reads and switches on the hosts that parking shuts down. It switches none off."""

from nova_uniserver.cloud.marks.aggregate import Marks
from nova_uniserver.recovery.fencing import agents, trust
from nova_uniserver.recovery.fencing.devices import Devices, Level

# An outlet stays on when its host shuts down, and so can neither tell nor wake it.
_PDU_AGENTS = frozenset(
    f"fence_{name}"
    for name in (
        *("apc", "apc_snmp", "cdu", "cyberpower_ssh", "eaton_snmp", "eaton_ssh"),
        *("emerson", "eps", "epsr2", "ipdu", "lindypdu", "netio", "powerman"),
        *("raritan", "raritan_px3", "tripplite_snmp", "wti"),
    )
)
# A BMC drops a request now and then.
_TRIES = 3


class Switches:
    def __init__(self, devices: Devices, timeout: float) -> None:
        self._devices, self._timeout = devices, timeout

    def trusted(self, host: str, marks: Marks) -> list[Level]:
        """Return the levels by which a host can be parked."""
        return [e for e in self._levels(host) if trust.trusted(e, host, marks)]

    def confirm_off(self, host: str, marks: Marks) -> None:
        """Raise AgentFailed unless a trusted device reads off."""
        agents.level_that_is_off(self.trusted(host, marks), self._timeout)

    def switch_on(self, host: str, marks: Marks) -> None:
        """Switch a host on through any trusted device, or raise AgentFailed."""
        cause = agents.AgentFailed("it has no trusted BMC")
        for level in self.trusted(host, marks) * _TRIES:
            try:
                return agents.switch_on(level.devices[0], self._timeout)
            except agents.AgentFailed as error:
                cause = agents.AgentFailed(f"{level.label}: {error}")
        raise cause

    def _levels(self, host: str) -> list[Level]:
        # A level of several devices has one for each power supply.
        return [
            level
            for level in self._devices.levels(host)
            if level.switches_power and len(level.devices) == 1
            if not level.devices[0].agent.names & _PDU_AGENTS
        ]
