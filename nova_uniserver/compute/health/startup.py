"""Works out the health with which a service starts, from what the last one left.

That is the state file, and the summary in Nova's database. The summary counts where
the file is lost or out of date, as it is after a time on a full or read-only disk.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compute.health.state_file import StateRecord
from nova_uniserver.policy.health import judgement, parts, time_gaps
from nova_uniserver.policy.health.crashes import Crash
from nova_uniserver.policy.health.margins import MarginHistory
from nova_uniserver.policy.health.model import (
    UNKNOWN,
    Health,
    HealthSettings,
    ProbationPart,
)
from nova_uniserver.policy.health.suspects import Suspect
from nova_uniserver.policy.lifecycle import Cause, State


@dataclasses.dataclass(frozen=True)
class PreviousRun:
    record: StateRecord | None = None
    #: There is a state file, which cannot be used.
    unreadable: bool = False
    #: There is none, because an operator has deleted it to start afresh.
    deleted: bool = False
    published: HostSummary | None = None

    def file_predates(self, boot_id: str) -> bool:
        """Return whether the state file is from an earlier boot than this one."""
        return self.record is not None and self.record.boot_id != boot_id

    @property
    def unsaved(self) -> HostSummary | None:
        """Return the published summary, if it is newer than the state file."""
        if self.deleted or not self.published:
            return None
        missed = not self.record or self.published.revision > self.record.revision
        return self.published if missed else None


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def first_record(
    past: PreviousRun,
    boot_id: str,
    wall: float,
    settings: HealthSettings,
    *,
    fenced: bool = False,
    tested: Callable[[], bool] = lambda: False,
) -> StateRecord:
    """Return the new service's record, which has no cursors yet.

    A loss of power is no crash if tested() says that a fence test has caused it.
    """
    record, unsaved, now = past.record, past.unsaved, max(wall, time_gaps.EARLIEST)
    previous = _resumed(record, boot_id, now, settings) if record else None
    last_boot, clean = boot_id, True
    if record:
        last_boot, clean = record.boot_id, record.stopped_cleanly
    if unsaved and unsaved.boot_id:
        last_boot, clean = unsaved.boot_id, unsaved.stopped
    # Only a Reliable host drills.
    if unsaved and not unsaved.drill_ends:
        published = unsaved.status.state, unsaved.since, unsaved.reason, unsaved.part
        previous = judgement.recover(previous, *published, now, settings)
    rebooted = last_boot != boot_id
    clean = clean or (rebooted and tested())
    first = judgement.start(
        previous,
        now,
        settings,
        rebooted=rebooted,
        stopped_cleanly=clean,
        fenced=fenced,
        state_lost=past.unreadable,
    )
    if rebooted:
        crash = None if clean else Crash(fenced=fenced)
        first = dataclasses.replace(first, crash=crash)
    if unsaved:
        first = parts.with_suspects(first, unsaved.parts)
    revisions = (each.revision for each in (record, past.published) if each)
    last = unsaved or record
    return StateRecord(
        boot_id,
        False,
        first,
        retreated=bool(record and record.retreated),
        margin_history=last.margin_history if last else MarginHistory(),
        watched_until=now,
        revision=max(revisions, default=0) + 1,
    )


def _resumed(
    record: StateRecord, boot_id: str, now: float, settings: HealthSettings
) -> Health:
    saved, watched_until = record.health, record.watched_until
    if watched_until is None:
        # The first release stored neither that time nor any of these parts.
        watched_until = time_gaps.latest(saved, settings)
        if record.boot_id == boot_id:
            watched_until = max(watched_until, now)
        if saved.state is not State.RELIABLE:
            saved = dataclasses.replace(
                saved, on_probation=_on_probation(saved), suspect_parts=_suspects(saved)
            )
    return time_gaps.resume(saved, watched_until, now, settings)


def _suspects(saved: Health) -> tuple[Suspect, ...]:
    """Return the suspect parts of a record of the first release."""
    return tuple(
        Suspect(component, saved.part if f"({component}" in saved.reason else "", first)
        for component, history in saved.histories.items()
        if (first := history.first_uncorrected) is not None
    )


def _on_probation(saved: Health) -> tuple[ProbationPart, ...]:
    """Return the parts on probation in such a record, whose reason names one."""
    parts = [
        ProbationPart(component)
        for component, history in saved.histories.items()
        if history.first_uncorrected is not None or f"({component}" in saved.reason
    ]
    if not parts or saved.cause in (Cause.CRASH, Cause.FENCE, Cause.STATE_LOST):
        parts.append(UNKNOWN)
    return tuple(parts)
