"""Works out which outlet or machine a device's settings select, however spelled."""

import collections
import contextlib
import dataclasses
import hashlib
import ipaddress
import json
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from pathlib import Path

from nova_uniserver.recovery.fencing.metadata import KDUMP, FenceAgent, plain

SECRET = re.compile("pass|secret|token|key|community|credential|hexadecimal_kg", re.I)
# These say how to talk to a device. Any other setting may say which device it is.
_MANNER = re.compile(
    r"""
    .*(_path|timeout|retries|_prompt|_version|_sleep|separator) | (snmp|ssl|tls|proxy).*
    | login | user(name)? | auth | cipher | lanplus | privlvl | identity_file | cacert
    | ssh | secure | ssh_options | insecure | notls | disable_ssl | inet[46]_only
    | (use_)?sudo | delay | power_wait | retry_on | retrysleep | method | quiet
    | port_as_ip | redfish_uri | ribcl | boot_option | page | exec | vmware_type
    | use_cookies | cookie_file | disable_http_filter | filter | limit | host_os
    | force | graceful | load_on_activate | pve_node(_auto)? | apiversion | api_type
    | type | random_sleep_range | family | ram_role | msi | serviceaccount | earlyexit
    | runon(warn|fail) | boto3_debug | stackdriver_logging | user_domain_name
    """,
    re.VERBOSE,
)
# One device serves all of these. Any other port may lead to another device.
_USUAL_PORTS = frozenset({"22", "23", "80", "161", "443", "623"})
# Seconds for resolving all names. DNS that is down must not stop the service.
_DNS_TIMEOUT = 3.0


@dataclasses.dataclass(frozen=True)
class Target:
    agent: FenceAgent
    #: Empty if the settings name none.
    address: str
    port: str
    #: The plug, the system and whatever else selects something at that address.
    selectors: Mapping[str, str]

    @property
    def fingerprint(self) -> str:
        """A short digest, which holds no secret and is stored in Nova."""
        name = Path(self.agent.program).name
        parts = [name, self.address, self.port, sorted(self.selectors.items())]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:8]


def unquoted(value: str) -> str:
    """Return a value as the agents read it, without double quotes around it."""
    return re.sub(r'^"(.*)"$', r"\1", value)


def target(agent: FenceAgent, settings: Mapping[str, str]) -> Target:
    """Return what these settings select, in one spelling."""
    values = {plain(name): unquoted(value) for name, value in settings.items()}
    for old, new in (("ipaddr", "ip"), ("port", "plug")):
        if old in values and new not in values:
            values[new] = values.pop(old)
    # The agents ignore this setting's value.
    if "port_as_ip" in values and "plug" in values:
        values["ip"] = values.pop("plug")
    address, port = values.pop("ip", "").lower(), values.pop("ipport", "")
    if address.count(":") == 1:
        address, port = address.split(":")
    if both := re.fullmatch(r"(\d+):(\d+)", values.get("plug", "")):
        values["switch"], values["plug"] = both.groups()
    selectors = {
        name: _spelling(value)
        for name, value in values.items()
        if value and not SECRET.search(name) and not _MANNER.fullmatch(name)
    }
    if selectors.get("switch") == "1":
        del selectors["switch"]
    port = _spelling(port)
    port = "" if port in _USUAL_PORTS else port
    return Target(agent, _literal(address) or address.rstrip("."), port, selectors)


def _spelling(value: str) -> str:
    if re.fullmatch("[0-9]+", value):
        return value.lstrip("0") or "0"
    return re.sub("/+", "/", value).rstrip("/")


def _literal(address: str) -> str | None:
    try:
        return str(ipaddress.ip_address(address.strip("[]")))
    except ValueError:
        return None


def shared(owned: Sequence[tuple[str, Target]]) -> tuple[int, int] | None:
    """Return the positions of two targets that are one device with two owners."""
    resolved = _resolve({each.address for _, each in owned})
    selections = [_selection(each) for _, each in owned]
    seen: dict[object, list[int]] = collections.defaultdict(list)
    for position, (owner, each) in enumerate(owned):
        selection = selections[position]
        for address in {each.address, *resolved.get(each.address, ())}:
            neighbours = seen[_place(each, address, selection)]
            for earlier in neighbours:
                other_owner, other = owned[earlier]
                # Two names for one address may be two BMCs behind a proxy.
                if owner == other_owner or address not in (each.address, other.address):
                    continue
                if _overlap(selection, selections[earlier], each.agent == other.agent):
                    return earlier, position
            neighbours.append(position)
    return None


def _selection(each: Target) -> dict[str, str]:
    """Return the selectors that the agent heeds."""
    agent = each.agent
    return {
        name: value.lower() if agent.parameters or name == "plug" else value
        for name, value in each.selectors.items()
        if (name in agent.parameters or not agent.parameters)
        and not (name == "plug" and agent.ignores_plug)
    }


def _place(each: Target, address: str, selection: Mapping[str, str]) -> object:
    """Return what two targets must have in common to be the same device."""
    agent = each.agent
    if KDUMP in agent.names:
        return KDUMP, selection.get("nodename")
    port = "" if each.port == agent.default_port else each.port
    if address and agent.parameters:
        # A BMC or a PDU speaks several protocols, so the agent does not matter.
        return address, port, selection.get("plug"), selection.get("target")
    return agent.program, address, port, frozenset(selection.items())


def _overlap(
    one: Mapping[str, str], other: Mapping[str, str], same_agent: bool
) -> bool:
    if same_agent:
        return one == other
    return all(one[name] == other[name] for name in one.keys() & other.keys())


def _resolve(addresses: Iterable[str]) -> dict[str, set[str]]:
    """Resolve the names, if there are numeric addresses that they could equal."""
    given = set(filter(None, addresses))
    names = {each for each in given if not _literal(each)}
    if not names or names == given:
        return {}
    pool = futures.ThreadPoolExecutor(16, "uniserver-dns")
    lookups = {pool.submit(_addresses_of, name): name for name in names}
    done = futures.wait(lookups, _DNS_TIMEOUT).done
    pool.shutdown(wait=False, cancel_futures=True)
    return {lookups[each]: each.result() for each in done}


def _addresses_of(name: str) -> set[str]:
    with contextlib.suppress(OSError, ValueError):
        return {str(each[4][0]) for each in socket.getaddrinfo(name, None)}
    return set()
