"""Says why a host has died, from what its sources bring after the reboot.

Only a source's first answer counts, because it has what was logged since the source
was last read. Older records have been read before, and newer ones are no cause.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from nova_uniserver.policy.errors import Component, ErrorCount, Severity

#: The cause is part of the host's published reason, which must stay short.
MAX_CAUSES = 3
#: A cause with these words is the fence's own doing, or may be, if the host was fenced.
POWER_OFF, POWER_LOST = "the power was switched off", "a loss of power"
_LEAD = "logged when it went down: "
_JOINT = f"; {_LEAD}"


@dataclasses.dataclass(frozen=True, slots=True)
class Crash:
    """What is known of the host's last unclean reboot."""

    #: The latest records that can have ended the host, as clauses, oldest first.
    causes: tuple[str, ...] = ()
    #: The sources that have not answered since. None before the first poll.
    unread: tuple[str, ...] | None = None
    #: Their answers still count.
    waiting: bool = True
    fenced: bool = False

    @property
    def code(self) -> str:
        """The reason code for what is known."""
        if self.causes:
            return "cause_logged"
        return "log_unread" if self.unread else "nothing_logged"

    @property
    def clause(self) -> str:
        """What is known, in words. Empty before the first poll."""
        if self.unread is None:
            return ""
        if self.causes or not self.unread:
            return ", then ".join(self.causes) or "nothing"
        names = " and ".join(self.unread)
        if self.waiting:
            return f"nothing so far, but there is no answer yet from {names}"
        return f"nothing, but {names} could not be read"


def observe(
    crash: Crash,
    causes: Sequence[str],
    errors: Iterable[ErrorCount],
    unanswered: Collection[str],
    *,
    overdue: bool,
) -> Crash:
    """Return what is known after one more poll. Once overdue, the wait ends."""
    before = unanswered if crash.unread is None else crash.unread
    unread = tuple(each for each in before if each in unanswered)
    found = list(crash.causes)
    if unread != crash.unread:
        causes = _without_fence(causes) if crash.fenced else causes
        # A source's own words say more than a count does.
        told = " ".join((*found, *causes))
        found = [*_uncorrected(errors, told), *found, *causes]
    latest = tuple(dict.fromkeys(found))[-MAX_CAUSES:]
    return Crash(latest, unread, bool(unread) and not overdue, crash.fenced)


def in_reason(reason: str, crash: Crash) -> str:
    """Return a host's reason with what is now known, in place of what was known."""
    return f"{reason.partition(_JOINT)[0]}; {describe(crash)}"


def describe(crash: Crash | None) -> str:
    """Return what was logged, as a phrase that can stand by itself."""
    return f"{_LEAD}{crash.clause}" if crash and crash.clause else ""


def _without_fence(causes: Iterable[str]) -> list[str]:
    # To a host, a fence that switches its outlet off looks like any loss of power.
    return [
        f"{each}, which the fence may have caused" if POWER_LOST in each else each
        for each in causes
        if POWER_OFF not in each
    ]


def _uncorrected(errors: Iterable[ErrorCount], told: str) -> list[str]:
    return [
        f"an uncorrected error in {each.component} {each.part}".strip()
        for each in errors
        if each.severity is Severity.UNCORRECTED
        # A disk's unreadable sector does not end a host.
        and each.component is not Component.DISK
        and not (each.part and each.part in told)
    ]
