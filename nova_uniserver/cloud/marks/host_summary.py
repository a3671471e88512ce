"""What a host tells operators and the recovery service about itself.

The API shows no compute node's stats, and a trait holds neither a time nor a reason.
But a hypervisor's cpu_info is free JSON, which only an admin sees.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from nova_uniserver.cloud import codec, marks
from nova_uniserver.policy.health.margins import MarginHistory
from nova_uniserver.policy.health.parts import PartReport
from nova_uniserver.policy.health.storage import StorageReport
from nova_uniserver.policy.scheduling.placement import HostStatus

_KEY, _GUESTS_KEY = "uniserver", "uniserver_guests"
#: The first list that is new to a reader may have been made before it began to wait.
LISTS_TO_AWAIT = 3
# A status that cannot be read must not pass for health.
_NO_STATUS = {"uniserver_state": "unknown"}


@dataclasses.dataclass(frozen=True)
class HostSummary:
    status: HostStatus
    since: float = 0.0
    reason: str = ""
    #: The part whose errors led to the state.
    part: str = ""
    #: When the drill ends, if the state is a drill.
    drill_ends: float | None = None
    report_interval: int = 10
    #: Whether this release of the compute service sets the next field.
    announces_stop: bool = False
    #: The compute service has been stopped cleanly, as in a planned reboot.
    stopped: bool = False
    #: Whether its drain sends all members of an affinity group after the first.
    drains_groups: bool = False
    #: Whether it leaves its drain to the recovery service. An older release does not.
    drained_by_service: bool = False
    #: Its [pci] aliases whose devices can be live-migrated.
    migratable_aliases: tuple[str, ...] = ()
    #: Whether it drops each request for a server that has left while it was down.
    drops_late_requests: bool = False
    #: Whether it tells, while it is held after a fence, that no guest runs on it.
    reports_no_guests: bool = False
    #: The kernel's boot id, when this summary was published.
    boot_id: str = ""
    #: The state file's revision. A file with a lower one has missed a change.
    revision: int = 0
    #: The options that other services compare or use, as conf.shared summarizes them.
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    storage: StorageReport = dataclasses.field(default_factory=StorageReport)
    #: The parts that have errors or conditions.
    parts: tuple[PartReport, ...] = ()
    #: What was logged when the host went down, if this boot has followed a crash.
    crash: str = ""
    #: Whether it follows Verb.SHUT_DOWN once it is empty.
    can_shut_down: bool = False
    #: Whether it takes orders for its margins, and how it has fared at extended ones.
    governed: bool = False
    margin_history: MarginHistory = dataclasses.field(default_factory=MarginHistory)

    @property
    def traits(self) -> set[str]:
        return marks.traits(self.status) | ({marks.STOPPED} if self.stopped else set())


@dataclasses.dataclass(frozen=True)
class GuestList:
    """The servers that have a guest on the host, as of Nova's last report."""

    #: By the host's clock. It is renewed at a change, and on request.
    listed: float
    servers: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Stats:
    status: Mapping[str, str]


def attach(cpu_info: str | None, summary: HostSummary) -> str:
    """Return the cpu_info with the summary in it."""
    fields = dataclasses.asdict(summary) | {"status": marks.stats(summary.status)}
    return _with(cpu_info, _KEY, fields)


def attach_guests(cpu_info: str | None, guests: GuestList) -> str:
    return _with(cpu_info, _GUESTS_KEY, dataclasses.asdict(guests))


def read(cpu_info: Mapping[str, Any] | None) -> HostSummary | None:
    """Return the host's summary, or None for a host that runs stock Nova."""
    if not cpu_info or _KEY not in cpu_info:
        return None
    fields = cpu_info[_KEY]
    stats = codec.salvage(_Stats({}), fields).status
    status = marks.status({**_NO_STATUS, **stats})
    summary = codec.salvage(HostSummary(status), fields)
    return dataclasses.replace(summary, status=status)


def read_guests(cpu_info: Mapping[str, Any] | None) -> GuestList | None:
    """Return the host's list of guests, or None if it has published none."""
    try:
        return codec.decode(GuestList, (cpu_info or {}).get(_GUESTS_KEY))
    except codec.Unreadable:
        return None


def traits(cpu_info: Mapping[str, Any] | None) -> set[str]:
    """Return the traits that the host would have, if placement had traits."""
    summary = read(cpu_info)
    return summary.traits if summary else set()


def _with(cpu_info: str | None, key: str, fields: Mapping[str, Any]) -> str:
    return json.dumps({**json.loads(cpu_info or "{}"), key: fields})
