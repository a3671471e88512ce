"""Learns from a fence agent what it can do, and refuses one that cuts no power."""

import dataclasses
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from nova_uniserver import programs
from nova_uniserver.exception import BadInput

KDUMP = "fence_kdump"
#: The one agent that is no program, but a part of the recovery service.
BLOCKLIST = "ceph_blocklist"
_TIMEOUT = 30.0
_MAX_BYTES = 2**22
# A script that has never heard of the action "metadata" might take it for "off". So
# we ask only one that names it, uses the agents' library, or hands over to an agent.
_KNOWS_METADATA = re.compile(
    rb"""
    ^[^\#\n]* (?<![\w/.-]) metadata (?![\w/.-])
    | ^\s* (from|import) \ fencing\b
    | exec \ \S*fence_\w+ (\ "\$@")? \s*$
    """,
    re.MULTILINE | re.VERBOSE,
)
_ISOLATES = "cuts a host off from its storage or network, and leaves its power on"
_NO_STATUS = "cannot both switch the power off and read it"
_NOVA = "reads Nova's records, and not the power"
# Metadata does not show what is wrong with some of these, and may be missing.
_REFUSED = {
    "fence_ack_manual": _NO_STATUS,
    "fence_brocade": _ISOLATES,
    "fence_cisco_mds": _ISOLATES,
    "fence_compute": _NOVA,
    "fence_crosslink": "takes a host that answers no ping for off",
    "fence_evacuate": _NOVA,
    "fence_heuristics_ping": _NO_STATUS,
    "fence_ifmib": _ISOLATES,
    "fence_mpath": _ISOLATES,
    "fence_ovh": _NO_STATUS,
    "fence_rcd_serial": _NO_STATUS,
    "fence_sanbox2": _ISOLATES,
    "fence_sbd": "reads its own message to the host, and not the power",
    "fence_scsi": _ISOLATES,
}
# They offer port_as_ip like the agent of a BMC, and still select a machine by plug.
_PLUG_UNDECLARED = frozenset({"fence_powerman", "fence_vmware"})


@dataclasses.dataclass(frozen=True)
class FenceAgent:
    program: str
    #: Its file's name, and that of the agent behind a link or a wrapper.
    names: frozenset[str] = frozenset()
    #: Each setting's current spelling, by all its names. Empty without metadata.
    parameters: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    default_port: str | None = None

    @property
    def ignores_plug(self) -> bool:
        """Whether its address alone selects the machine, as with a BMC."""
        return "port_as_ip" in self.parameters and not self.names & _PLUG_UNDECLARED


def plain(name: str) -> str:
    """Return a setting's name in lower case and with underscores."""
    return name.lower().replace("-", "_")


def load(name: str) -> FenceAgent:
    """Find an agent and read its metadata. Raise BadInput if it cannot fence."""
    if name == BLOCKLIST:
        return FenceAgent(name, frozenset({name}))
    _refuse_known(Path(name).name)
    program = _find(name)
    names = {Path(program).name, Path(program).resolve().name}
    root = _metadata(program)
    if root is not None:
        names.add(root.get("name", ""))
        if root.find(".//parameter[@name='sbd_path']") is not None:
            names.add("fence_sbd")
    for each in sorted(names):
        _refuse_known(each)
    if root is None:
        return FenceAgent(program, frozenset(names))
    if KDUMP not in names:
        _check_actions(root)
    port = root.find(".//parameter[@name='ipport']/content")
    default_port = None if port is None else port.get("default")
    return FenceAgent(program, frozenset(names), _parameters(root), default_port)


def _find(name: str) -> str:
    if not name:
        raise BadInput("agent is not set")
    # A service's PATH may lack the folder in which distributions put the agents.
    folders = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    if program := shutil.which(name, path=folders):
        return program
    if set(name) & set("\"'#;"):
        raise BadInput("agent: a value takes no quotes, and no comment after it")
    raise BadInput("agent is not installed, or cannot be run")


def _refuse_known(name: str) -> None:
    if name in _REFUSED:
        raise BadInput(f"{name} {_REFUSED[name]}; use a BMC or a PDU")


def _metadata(program: str) -> ElementTree.Element | None:
    try:
        with Path(program).open("rb") as file:
            if not _KNOWS_METADATA.search(file.read(_MAX_BYTES)):
                return None
        done = programs.run([program], _TIMEOUT, "action=metadata\n")
        root = ElementTree.fromstring(done.stdout.strip() if done else "")
    except (OSError, ElementTree.ParseError):
        return None
    return root if root.tag == "resource-agent" else None


def _check_actions(root: ElementTree.Element) -> None:
    actions = {each.get("name"): each for each in root.iter("action")}
    # Pacemaker must undo such a fence before the host, which still runs, may return.
    unfencing = actions["on"].attrib if "on" in actions else {}
    if "1" in (unfencing.get("automatic"), unfencing.get("on_target")):
        raise BadInput(f"the agent {_ISOLATES}; use a BMC or a PDU")
    if actions and not {"off", "status"} <= actions.keys():
        raise BadInput(f"the agent {_NO_STATUS}; use a BMC or a PDU")


def _parameters(root: ElementTree.Element) -> dict[str, str]:
    found = [(e.get("name", ""), e.get("obsoletes")) for e in root.iter("parameter")]
    spellings = {plain(name): name for name, _ in found}
    return spellings | {plain(old): name for name, old in found if old}
