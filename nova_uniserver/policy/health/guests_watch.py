"""When a guest whose owner has asked for a watch counts as hung."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nova_uniserver.policy.health.guests import Failure, GuestSettings
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery.restore import ENTRY_PREFIX

#: The keys in a server's metadata.
WATCH, TIMEOUT = "uniserver:watch", "uniserver:watch_timeout"
DEFAULT_TIMEOUT, MIN_TIMEOUT, MAX_TIMEOUT = 120, 10, 7 * 86400
# Guests that fell silent more seconds than this before another have another cause.
_AT_ONCE = 300.0
_MODES = {"agent": Failure.HANG_AGENT, "output": Failure.HANG_OUTPUT}


class Watch(NamedTuple):
    #: What the guest's silence would be.
    failure: Failure
    timeout: float


def parse(metadata: Mapping[str, str], *, has_agent: bool) -> Watch | Reason | None:
    """Return the watch that a server's metadata asks for, or why it is ignored.

    A bad timeout cancels the watch. The default may be far shorter than was meant.
    """
    if (mode := metadata.get(WATCH)) is None:
        return None
    if not (failure := _MODES.get(mode.strip().lower())):
        return Reason("bad_watch", f"{WATCH} is {mode!r}, and not agent or output")
    text = metadata.get(TIMEOUT, str(DEFAULT_TIMEOUT))
    timeout = int(text) if re.fullmatch(r"\s*[0-9]{1,9}\s*", text) else 0
    if not MIN_TIMEOUT <= timeout <= MAX_TIMEOUT:
        wanted = f"a whole number from {MIN_TIMEOUT} to {MAX_TIMEOUT}"
        return Reason("bad_watch_timeout", f"{TIMEOUT} is {text!r}, and not {wanted}")
    if failure is Failure.HANG_AGENT and not has_agent:
        return Reason("no_agent_channel", "its image does not set hw_qemu_guest_agent")
    return Watch(failure, timeout)


def ignored_action(why: Reason) -> str:
    """Return the name of the action that tells an owner why a watch is ignored."""
    return ENTRY_PREFIX + why.code


class Probe(NamedTuple):
    """What one check of a running guest has found."""

    #: It changes while the guest works: its I/O counters, or the state of its log.
    marker: object = None
    #: Whether its agent has answered.
    answered: bool = False
    #: Whether a program in the guest has the agent's channel open.
    connected: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class WatchedGuest:
    """All times are on the monotonic clock."""

    watch: Watch
    #: When it last booted, as far as the host knows.
    booted: float
    #: When it last showed a sign of life, or had a reason to show none.
    active: float
    project: str = ""
    #: When the last probe that has ended began.
    probed: float = -math.inf
    answered: float = -math.inf
    #: When its reset was last put off, as when the host was the likely cause.
    shielded: float = -math.inf
    running: bool = False
    marker: object = None
    #: Whether it has ever had an agent. One that never ran has not stopped.
    had_agent: bool = False


def observe(
    guest: WatchedGuest, probe: Probe | None, began: float, ended: float
) -> WatchedGuest:
    """Add a probe, which is None if the guest does not run or cannot be read."""
    if probe is None:
        return dataclasses.replace(
            guest, active=ended, probed=began, running=False, marker=None
        )
    alive = probe.answered or probe.marker != guest.marker
    return dataclasses.replace(
        guest,
        active=ended if alive else guest.active,
        probed=began,
        running=True,
        answered=began if probe.answered else guest.answered,
        marker=probe.marker,
        had_agent=guest.had_agent or probe.answered or probe.connected,
    )


def _silent_since(guest: WatchedGuest, settings: GuestSettings) -> float:
    if guest.answered > guest.booted:
        return guest.active
    return max(guest.active, guest.booted + settings.boot_time)


def silence(guest: WatchedGuest, settings: GuestSettings) -> float:
    """Return for how many seconds probes have found no sign of life after its boot."""
    if guest.watch.failure is Failure.HANG_AGENT and not guest.had_agent:
        return 0.0
    return max(guest.probed - _silent_since(guest, settings), 0.0)


def missing_agent(guest: WatchedGuest, settings: GuestSettings) -> Reason | None:
    """Return a reason if the guest has had its time to start an agent, and has not."""
    due = guest.booted + settings.boot_time + guest.watch.timeout
    wanted = guest.watch.failure is Failure.HANG_AGENT
    if wanted and not guest.had_agent and guest.running and guest.probed > due:
        return Reason("no_agent", "its guest has never run qemu-guest-agent")
    return None


def looks_hung(guest: WatchedGuest, settings: GuestSettings) -> bool:
    """Return whether the guest is suspect, which it is well before its timeout."""
    # An agent should answer each probe. Only its owner knows a log's pace.
    agent = guest.watch.failure is Failure.HANG_AGENT
    return silence(guest, settings) > (0.0 if agent else guest.watch.timeout / 2)


def many_hung(
    guest: WatchedGuest, guests: Iterable[WatchedGuest], settings: GuestSettings
) -> Reason | None:
    """Return a reason if so many guests hang with this one that the host is suspect.

    Those that have long been silent do not count, and each other project counts once.
    Otherwise one tenant's dead guests would end all resets on the host.
    """
    peers = [g for g in guests if g.running and g.active >= guest.active - _AT_ONCE]
    hung = [each.project for each in peers if looks_hung(each, settings)]
    count = hung.count(guest.project) + len(set(hung) - {guest.project})
    if count >= settings.many_hung and count > len(peers) - len(hung):
        text = f"{len(hung)} of its {len(peers)} watched guests look hung at once"
        return Reason("many_hung", text)
    return None


def is_hung(guest: WatchedGuest, settings: GuestSettings) -> bool:
    """Return whether the guest has been silent for its timeout, on a sound host.

    Guests recover from a host's trouble one by one, so each gets its timeout again.
    """
    unshielded = guest.probed - guest.shielded
    return min(silence(guest, settings), unshielded) >= guest.watch.timeout
