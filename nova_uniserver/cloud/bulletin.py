"""What a host tells operators about itself.

The API shows no compute node's stats, and a trait holds neither a time nor a reason.
But a hypervisor's cpu_info is free JSON, which only an admin sees.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from nova_uniserver.cloud import marks
from nova_uniserver.policy.placement import HostStatus

_KEY = "uniserver"


@dataclasses.dataclass(frozen=True)
class Bulletin:
    status: HostStatus
    since: float
    reason: str
    #: The one whose errors led to the state.
    part: str
    #: The end of the drill that the state is, if it is one.
    drill_ends: float | None
    report_interval: int


def attach(cpu_info: str | None, bulletin: Bulletin) -> str:
    fields = dataclasses.asdict(bulletin) | {"status": marks.stats(bulletin.status)}
    return json.dumps({**json.loads(cpu_info or "{}"), _KEY: fields})


def read(cpu_info: Mapping[str, Any] | None) -> Bulletin | None:
    """None for a host that runs stock Nova."""
    if not cpu_info or _KEY not in cpu_info:
        return None
    fields = cpu_info[_KEY]
    known = {each.name: fields[each.name] for each in dataclasses.fields(Bulletin)}
    known["status"] = marks.status(fields["status"])
    return Bulletin(**known)


def traits(cpu_info: Mapping[str, Any] | None) -> set[str]:
    """Those that the host has, where placement has traits."""
    told = read(cpu_info)
    return marks.traits(told.status) if told else set()
