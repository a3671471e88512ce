"""Reads the file with each host's fence devices. No message quotes a value of it."""

import configparser
import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from nova_uniserver.exception import BadInput

KDUMP = "fence_kdump"
MAX_BYTES = 2**24
_SHARED = "*"
# We choose the action, and an agent that is told to talk prints its passwords.
_OURS = ("action", "option", "verbose", "verbose_level", "debug", "debug_file")


@dataclasses.dataclass(frozen=True)
class Device:
    label: str
    program: str
    settings: Mapping[str, str] = dataclasses.field(repr=False)

    @property
    def switches_power(self) -> bool:
        """The other kind only hears a crash kernel, in which no guest runs."""
        return Path(self.program).name != KDUMP


class Devices:
    def __init__(self, path: Path | None) -> None:
        self._by_host: dict[str, list[Device]] = {}
        if path:
            try:
                self._collect(_sections(path))
            except BadInput as error:
                raise BadInput(f"{path}: {error}") from None

    def of(self, host: str) -> list[Device]:
        """In the order in which to try them."""
        return self._by_host.get(host.lower(), [])

    def _collect(self, sections: Mapping[tuple[str, str], dict[str, str]]) -> None:
        owners: dict[object, str] = {}
        for (host, label), own in sections.items():
            if host == _SHARED:
                continue
            try:
                device = _device(host, label, sections.get((_SHARED, label), {}) | own)
            except BadInput as error:
                raise BadInput(f"[{host} {label}]: {error}") from None
            target = (device.program, frozenset(device.settings.items()))
            if (other := owners.setdefault(target, host)) != host:
                raise BadInput(f"[{host} {label}]: is the same device as {other}'s")
            self._by_host.setdefault(host, []).append(device)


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
        sections[key] = {k.replace("-", "_"): v for k, v in parser[name].items()}
    return sections


def _device(host: str, label: str, settings: dict[str, str]) -> Device:
    agent = settings.pop("agent", "")
    if not agent:
        raise BadInput("agent is not set")
    # A service's PATH may lack the folder in which distributions put the agents.
    program = shutil.which(
        agent, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    )
    if not program and set(agent) & set("\"'#;"):
        raise BadInput("agent: a value takes no quotes, and no comment after it")
    if not program:
        raise BadInput("agent is not installed, or cannot be run")
    if taken := [name for name in _OURS if name in settings]:
        raise BadInput(f"{taken[0]} must not be set")
    if Path(program).name == "fence_redfish" and not settings.get("systems_uri"):
        raise BadInput(
            "systems_uri is not set, so the agent might switch another system"
        )
    if Path(program).name == KDUMP:
        settings.setdefault("nodename", host)
    return Device(label, program, settings)
