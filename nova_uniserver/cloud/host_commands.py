"""Sends an admin's command to a host's service, through the compute API.

Nova passes a request for a hypervisor's uptime, or for a server's diagnostics, to the
host, together with the caller's identity and global request ID. That ID holds the
command, and the host answers in the place of the uptime or the diagnostics. Nothing is
stored, so no host polls.

A command that changes anything needs a ticket from the host. See
compute/remote_commands.py.
"""

import dataclasses
import enum
import json
import re
import uuid
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Self

from nova_uniserver.cloud.api import suppress_refusal
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.placement import short_name
from nova_uniserver.exception import BadInput, Refused, Unreachable
from nova_uniserver.policy import priority

# "unic" in hexadecimal. A verb, an argument and a ticket fill the rest of the UUID.
_START = "756e6963"
_ID = re.compile(f"req{_START}([0-9a-f]{{2}})([0-9a-f]{{6}})([0-9a-f]{{16}})")
#: The key of a host's answer.
ANSWER = "uniserver"
# With later microversions Nova does not ask the host, or drops what it does not know.
_UPTIME, _DIAGNOSTICS = "2.53", "2.47"
# Seconds. Nova waits 60 for the host.
_TIMEOUT = 75.0

#: What to do with each override of a server: a value sets it, and None unsets it.
Changes = Mapping[str, str | None]
# The argument of OVERRIDE has one bit for each change. Only append to this.
_CHANGES = (
    (priority.OWN_EXEMPT, None),
    (priority.OWN_EXEMPT, "true"),
    (priority.OWN_PRIORITY, None),
    *((priority.OWN_PRIORITY, each) for each in "0123"),
)


class Verb(enum.IntEnum):
    EXPLAIN = 1
    TICKET = 2
    RESET = 3
    #: Their argument is the drill's seconds.
    DRILL_UNRELIABLE = 4
    DRILL_UNAVAILABLE = 5
    END_DRILL = 6
    #: It comes with a server.
    OVERRIDE = 7
    #: The host answers once its shutdown has begun, unless that cuts the answer off.
    SHUT_DOWN = 8
    #: For a governed host, which answers before it switches. The argument of the first
    #: two is the lease in seconds. Only the second extends under high-priority servers.
    EXTEND_MARGINS = 9
    EXTEND_REGARDLESS = 10
    NOMINAL_MARGINS = 11


@dataclasses.dataclass(frozen=True)
class Command:
    #: A Verb, unless a later release has sent it.
    verb: int
    argument: int = 0
    ticket: int = 0

    @classmethod
    def from_request_id(cls, request_id: str | None) -> Self | None:
        found = _ID.fullmatch((request_id or "").replace("-", ""))
        return cls(*(int(each, 16) for each in found.groups())) if found else None

    @classmethod
    def override(cls, changes: Changes) -> Self:
        bits = (1 << _CHANGES.index(each) for each in changes.items())
        return cls(Verb.OVERRIDE, sum(bits))

    @property
    def request_id(self) -> str:
        digits = f"{_START}{self.verb:02x}{self.argument:06x}{self.ticket:016x}"
        return f"req-{uuid.UUID(digits)}"

    @property
    def changes(self) -> Changes:
        return dict(c for bit, c in enumerate(_CHANGES) if self.argument >> bit & 1)


def send(
    api: ComputeApi,
    host: str,
    command: Command,
    server: str | None = None,
    *,
    timeout: float = _TIMEOUT,
) -> dict[str, Any]:
    """Have the host carry out a command, and return its result."""
    if not api.is_newer_than_ocata():
        raise BadInput("the compute API of Ocata cannot pass a command to a host")
    uptime = f"/os-hypervisors/{_hypervisor(api, host)}/uptime"

    def call(command: Command, server: str | None = None) -> dict[str, Any]:
        path = f"/servers/{server}/diagnostics" if server else uptime
        try:
            view = api.send(
                _DIAGNOSTICS if server else _UPTIME,
                "GET",
                path,
                request_id=command.request_id,
                timeout=timeout,
            )
        except Refused as error:
            if error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                maybe = ", but may have carried it out" if command.ticket else ""
                raise Unreachable(
                    f"host {host} has not answered the command{maybe}: {error}"
                ) from None
            if error.status != HTTPStatus.NOT_IMPLEMENTED:
                raise
            return _result(host, None)
        text = view.get(ANSWER) if server else view["hypervisor"]["uptime"]
        return _result(host, text)

    if command.verb != Verb.EXPLAIN:
        ticket = call(Command(Verb.TICKET))["ticket"]
        command = dataclasses.replace(command, ticket=ticket)
    return call(command, server)


def _result(host: str, text: Any) -> dict[str, Any]:
    try:
        answer = json.loads(text)[ANSWER]
    except (ValueError, TypeError, KeyError):
        raise BadInput(
            f"host {host} has ignored the command: it runs stock Nova or an older "
            "nova-uniserver, or a proxy has replaced the X-OpenStack-Request-ID header"
        ) from None
    if "error" in answer:
        raise BadInput(f"host {host} refuses: {answer['error']}")
    return dict(answer["result"])


def _hypervisor(api: ComputeApi, host: str) -> str:
    """Return the ID of the host's hypervisor. Most are named after their host."""
    views: Any = []
    with suppress_refusal(HTTPStatus.NOT_FOUND):
        name = re.sub(r"[^\w-].*", "", short_name(host), flags=re.ASCII)
        path = f"/os-hypervisors/detail?hypervisor_hostname_pattern={name}"
        views = api.call("GET", path)["hypervisors"]
    for candidates in (views, api.hypervisors()):
        for view in candidates:
            if view["service"]["host"] == host:
                return str(view["id"])
    raise BadInput(f"host {host} has no hypervisor in Nova")
