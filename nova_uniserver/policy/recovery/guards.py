"""Whether a silent host may be fenced. Each refusal comes with its reason."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from nova_uniserver.policy.recovery import heartbeats

#: The seconds over which fences are counted against their limit.
WINDOW = 3600.0
#: Without these an evacuation cannot work.
CONTROLLERS = ("nova-conductor", "nova-scheduler")


@dataclasses.dataclass(frozen=True)
class GuardSettings:
    silence: float
    settle_time: float
    max_silent: int
    max_silent_share: float
    max_fences_per_hour: int


@dataclasses.dataclass(frozen=True, slots=True)
class Watched:
    name: str
    #: Seconds since its last heartbeat.
    quiet: float
    rack: str | None = None
    #: By an operator, and not known to have died with running servers.
    disabled: bool = False
    paused: bool = False
    #: Forced down, by us or by anybody else.
    down: bool = False
    #: An operator has asked for its recovery.
    ordered: bool = False

    @property
    def event(self) -> str:
        """Hosts of one rack fail as one."""
        return f"rack {self.rack}" if self.rack else f"host {self.name[:200]}"


@dataclasses.dataclass(frozen=True)
class Trouble:
    """What stops all fencing. The details change while the cause lasts."""

    cause: str
    details: str
    #: An evacuation would get lost too.
    stops_evacuations: bool = False


def trouble(
    hosts: Sequence[Watched],
    controllers: Mapping[str, float],
    settings: GuardSettings,
) -> Trouble | None:
    """Controllers are the shortest silence by binary."""
    for binary in CONTROLLERS:
        if controllers.get(binary, settings.silence) >= settings.silence:
            details = f"no {binary} has a heartbeat"
            return Trouble("the control plane is down", details, stops_evacuations=True)
    # Those that an operator has picked still count, or the rest would follow.
    counted = [h for h in hosts if h.ordered or not (h.down or h.disabled or h.paused)]
    late = [h for h in counted if heartbeats.late(h.quiet, settings.silence)]
    events = len({host.event for host in late})
    beating = sum(not heartbeats.late(h.quiet, settings.silence) for h in hosts)
    if events > settings.max_silent:
        limit = f"max_silent ({settings.max_silent})"
    elif events and events / (events + beating) > settings.max_silent_share:
        limit = f"max_silent_share ({settings.max_silent_share:g})"
    else:
        return None
    return Trouble(
        "too many hosts are silent",
        f"{len(late)} of {len(hosts)}, as {events} racks or single hosts, "
        f"is over {limit}",
    )


def off_limits(host: Watched, *, ordered: bool = False) -> str | None:
    """Return why an operator wants the host left alone, if there is a reason."""
    if host.disabled and not ordered:
        return "an operator has disabled it"
    return "it is paused" if host.paused else None


def settling(calm: float, settings: GuardSettings) -> bool:
    """After an outage, hosts return one by one. Calm is the seconds since."""
    return calm < settings.settle_time


def overdue(host: Watched, settings: GuardSettings) -> bool:
    """Return whether the host has been silent for longer than one outage explains."""
    return host.quiet > 2 * (settings.silence + settings.settle_time)


def over_limit(
    host: Watched, recent: Collection[str], settings: GuardSettings
) -> str | None:
    """Recent are the events of the fences within the window."""
    others = [event for event in recent if not host.rack or event != host.event]
    racks = {event for event in others if event.startswith("rack ")}
    count = len(racks) + sum(event not in racks for event in others)
    if count < settings.max_fences_per_hour:
        return None
    return f"max_fences_per_hour ({settings.max_fences_per_hour}) is reached"
