"""Reads the file with each host's fence devices. No message quotes a secret."""

import collections
import configparser
import dataclasses
import functools
import ipaddress
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nova_uniserver.exception import BadInput
from nova_uniserver.recovery.fencing import metadata, targets
from nova_uniserver.recovery.fencing.metadata import BLOCKLIST, KDUMP, FenceAgent

MAX_BYTES = 2**24
#: For one host. The fingerprints of its trusted devices must fit into one mark.
MAX_DEVICES = 16
_SHARED = "*"
# We choose the action, and a verbose agent prints its passwords.
_OURS = ("action", "option", "verbose", "verbose_level", "debug", "debug_file")
# With these a stock agent succeeds and does nothing.
_IDLE = ("help", "version")
_MISLEADING = {
    "missing_as_off": "a machine that the device cannot find would count as off",
    "network_fencing": "a machine that only lost its network would count as off",
    "baremetalsolution": "the agent would not read the power",
}
_FALSE = ("0", "no", "off", "false")
_SELECTING = ("plug", "port", "ip", "ipaddr", "ipport", "systems_uri", "nodename")
# "Outlet #7" is a name, and "7 #left" is not.
_COMMENT = re.compile(r"\s;|\s#(?!\d)|^[\d.]+\s*[;#]")
_BLOCKLIST_SETTINGS = ("ip", "user", "conf", "keyring")
_CEPH_CONF = "/etc/ceph/ceph.conf"


@dataclasses.dataclass(frozen=True)
class Device:
    """One BMC, one outlet, or a host's address in Ceph."""

    #: Its section's label, and the plug if the section has several.
    label: str
    agent: FenceAgent
    settings: Mapping[str, str] = dataclasses.field(repr=False)

    @property
    def hears_crash_kernel(self) -> bool:
        return KDUMP in self.agent.names

    @property
    def blocklists(self) -> bool:
        return self.agent.program == BLOCKLIST

    @property
    def switches_power(self) -> bool:
        return not (self.hears_crash_kernel or self.blocklists)

    @functools.cached_property
    def target(self) -> targets.Target:
        return targets.target(self.agent, self.settings)

    @property
    def endpoint(self) -> object:
        """A key shared by devices to read in turn, as many PDUs take one session."""
        target = self.target
        return (target.address, target.port) if target.address else id(self)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that changes with the outlet or machine, not with the login."""
        return self.target.fingerprint


@dataclasses.dataclass(frozen=True)
class Level:
    """Devices that must all be off for their host to be off."""

    devices: tuple[Device, ...]

    @property
    def label(self) -> str:
        return " + ".join(each.label for each in self.devices)

    @property
    def switches_power(self) -> bool:
        return all(each.switches_power for each in self.devices)

    @property
    def hears_crash_kernel(self) -> bool:
        return any(each.hears_crash_kernel for each in self.devices)

    @property
    def blocklists(self) -> bool:
        return any(each.blocklists for each in self.devices)


@dataclasses.dataclass(frozen=True)
class _Section:
    label: str
    level: int | None
    devices: Sequence[Device]


class Devices:
    def __init__(self, path: Path | None) -> None:
        self._levels: dict[str, list[Level]] = {}
        if path:
            try:
                self._collect(_sections(path))
            except BadInput as error:
                raise BadInput(f"{path}: {error}") from None

    @property
    def hosts(self) -> list[str]:
        """The hosts that have a device, in lower case and in the file's order."""
        return list(self._levels)

    def levels(self, host: str) -> list[Level]:
        """Return a host's levels in the order in which to try them."""
        return self._levels.get(host.lower(), [])

    def switches(self, host: str) -> list[Device]:
        """Return those of a host's devices that switch its power."""
        levels = (each for each in self.levels(host) if each.switches_power)
        return [device for level in levels for device in level.devices]

    def blocklist(self, host: str) -> Device | None:
        """Return the device that blocklists a host in Ceph, if it has one."""
        return next((e.devices[0] for e in self.levels(host) if e.blocklists), None)

    def readable(self, host: str) -> list[Device]:
        """Return those of a host's devices that can be read, and must earn trust."""
        levels = (each for each in self.levels(host) if not each.hears_crash_kernel)
        return [device for level in levels for device in level.devices]

    def _collect(self, sections: Mapping[tuple[str, str], dict[str, str]]) -> None:
        load = functools.cache(metadata.load)
        by_host: dict[str, list[_Section]] = collections.defaultdict(list)
        for (host, label), own in sections.items():
            if host != _SHARED:
                shared = sections.get((_SHARED, label), {})
                try:
                    by_host[host].append(_section(host, label, shared, own, load))
                except BadInput as error:
                    raise BadInput(f"[{host} {label}]: {error}") from None
        _refuse_shared_devices(by_host)
        self._levels = {host: _levels(host, found) for host, found in by_host.items()}


def _sections(path: Path) -> dict[tuple[str, str], dict[str, str]]:
    parser = configparser.ConfigParser(
        interpolation=None, default_section="", delimiters="="
    )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"is larger than {MAX_BYTES >> 20} MiB")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        # An indented line would continue the value before it.
        parser.read_file(map(str.strip, lines))
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise BadInput("is not UTF-8 text") from None
    except configparser.MissingSectionHeaderError as error:
        raise BadInput(f"line {error.lineno}: comes before any [HOST LABEL]") from None
    except configparser.ParsingError as error:
        raise BadInput(f"line {error.errors[0][0]}: is no 'name = value'") from None
    except (
        configparser.DuplicateSectionError,
        configparser.DuplicateOptionError,
    ) as error:
        raise BadInput(f"line {error.lineno}: repeats an earlier name") from None
    sections = {}
    for name in parser.sections():
        words = name.lower().split()
        if len(words) != 2:
            raise BadInput(f"[{name}]: should be [HOST LABEL]")
        if (key := (words[0], words[1])) in sections:
            raise BadInput(f"[{name}]: repeats an earlier name")
        sections[key] = {metadata.plain(k): v for k, v in parser[name].items()}
    return sections


def _section(
    host: str,
    label: str,
    shared: Mapping[str, str],
    own: Mapping[str, str],
    load: Callable[[str], FenceAgent],
) -> _Section:
    agent = load(own.get("agent", shared.get("agent", "")))
    settings = _current_names(agent, shared) | _current_names(agent, own)
    del settings["agent"]
    level = settings.pop("level", None)
    if level is not None and not re.fullmatch("[0-9]{1,9}", level):
        raise BadInput("level must be a whole number, with no comment after it")
    if agent.program == BLOCKLIST:
        settings = _blocklist_settings(settings)
    _check(agent, settings)
    # An agent takes these for set even if their value is "false".
    settings = {k: v for k, v in settings.items() if k not in _MISLEADING}
    if KDUMP in agent.names:
        settings.setdefault("nodename", host)
    devices = _one_for_each_plug(Device(label, agent, settings))
    return _Section(label, None if level is None else int(level), devices)


def _current_names(agent: FenceAgent, settings: Mapping[str, str]) -> dict[str, str]:
    """Rename old settings, so that a host's "plug" overrides a shared "port"."""
    renamed: dict[str, str] = {}
    for name, value in settings.items():
        current = agent.parameters.get(name, name)
        if renamed.setdefault(current, value) != value:
            raise BadInput(f"{current} is set twice, under two of its names")
    return renamed


def _check(agent: FenceAgent, settings: Mapping[str, str]) -> None:
    for name, value in settings.items():
        if name in _OURS or (name in _IDLE and "plug_separator" in agent.parameters):
            raise BadInput(f"{name} must not be set")
        if name in _MISLEADING and targets.unquoted(value).lower() not in _FALSE:
            raise BadInput(f"{name} must not be set, because {_MISLEADING[name]}")
    if "fence_redfish" in agent.names and not settings.get("systems_uri"):
        raise BadInput(
            "systems_uri is not set, so the agent might switch another system"
        )


def _blocklist_settings(given: Mapping[str, str]) -> dict[str, str]:
    """Return a ceph_blocklist's settings, with their defaults and in one spelling."""
    settings = {"conf": _CEPH_CONF} | {k: targets.unquoted(v) for k, v in given.items()}
    if unknown := settings.keys() - _BLOCKLIST_SETTINGS:
        known = ", ".join(_BLOCKLIST_SETTINGS)
        raise BadInput(f"{min(unknown)} is no setting of {BLOCKLIST}; it has {known}")
    if missing := [name for name in ("ip", "user", "conf") if not settings.get(name)]:
        raise BadInput(f"{missing[0]} is not set")
    try:
        address = ipaddress.ip_address(settings["ip"].strip("[]"))
    except ValueError:
        address = None
    if not address or address.is_unspecified or "%" in str(address):
        raise BadInput("ip must be the one IP address from which the host reaches Ceph")
    user = settings["user"].removeprefix("client.")
    return settings | {"ip": str(address), "user": user}


def _one_for_each_plug(device: Device) -> list[Device]:
    """Split a list of plugs, since some agents would only ever use its first."""
    settings = device.settings
    key = "plug" if "plug" in settings else "port"
    separator = targets.unquoted(settings.get("plug_separator", "")) or ","
    for name in settings.keys() & _SELECTING:
        value = settings[name]
        parts = value.split(separator) if name == key else [value]
        if targets.unquoted(value) == value and any(map(_COMMENT.search, parts)):
            raise BadInput(
                f"{name}: a value takes no comment after it, and a list needs commas"
            )
    parts = targets.unquoted(settings.get(key, "")).split(separator)
    if len(parts) == 1:
        return [device]
    plugs = dict.fromkeys(part.strip() for part in parts if part.strip())
    if not plugs or any('"' in plug for plug in plugs):
        raise BadInput(f"{key}: should be a list such as 7,19")
    return [
        Device(f"{device.label}:{plug}", device.agent, {**settings, key: plug})
        for plug in plugs
    ]


def _levels(host: str, sections: Sequence[_Section]) -> list[Level]:
    bare = [each for each in sections if each.level is None]
    if bare and len(bare) < len(sections):
        # On a level of its own, a forgotten second supply would pass for the whole.
        raise BadInput(
            f"[{host} {bare[0].label}]: level is not set, "
            "though another device of this host has one"
        )
    grouped: dict[int, list[Device]] = collections.defaultdict(list)
    for position, each in enumerate(sections):
        grouped[position if each.level is None else each.level] += each.devices
    if sum(map(len, grouped.values())) > MAX_DEVICES:
        raise BadInput(f"{host} has more than {MAX_DEVICES} devices and plugs")
    levels = [Level(tuple(grouped[number])) for number in sorted(grouped)]
    for level in levels:
        _check_level(host, level)
    # A later level would not be tried, though it could bring more servers back.
    if early := [each for each in levels[:-1] if each.blocklists]:
        raise BadInput(f"[{host} {early[0].label}]: {BLOCKLIST} must be the last level")
    return levels


def _check_level(host: str, level: Level) -> None:
    if not level.switches_power and len(level.devices) > 1:
        agent = BLOCKLIST if level.blocklists else KDUMP
        raise BadInput(f"{host}: {agent} needs a level of its own")
    # A section that was copied and not edited leaves the second supply on.
    if twice := targets.shared([(each.label, each.target) for each in level.devices]):
        first, second = (level.devices[position].label for position in twice)
        raise BadInput(f"[{host} {second}]: is the same device as {first}")


def _refuse_shared_devices(by_host: Mapping[str, Sequence[_Section]]) -> None:
    owned = [
        (host, device)
        for host, sections in by_host.items()
        for section in sections
        for device in section.devices
    ]
    if twice := targets.shared([(host, _compared(each)) for host, each in owned]):
        (owner, first), (host, second) = (owned[position] for position in twice)
        raise BadInput(
            f"[{host} {second.label}]: is the same device as {owner}'s {first.label}"
        )


def _compared(device: Device) -> targets.Target:
    """Return a device's target. A script that is given only a login goes by that."""
    found = device.target
    if device.agent.parameters or found.address or found.selectors:
        return found
    return dataclasses.replace(found, selectors=device.settings)
