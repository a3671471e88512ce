"""The errors, conditions and causes of crashes in the BMC's event log."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from nova_uniserver import clock
from nova_uniserver.conf.bmc import GROUP
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.conf.types import DAY
from nova_uniserver.policy.errors import Component, Condition, DatedError, ErrorCount
from nova_uniserver.sources.base import (
    Cursor,
    NothingToRead,
    Reading,
    SourceError,
    add_up,
    decode_conditions,
    encode_conditions,
)
from nova_uniserver.sources.bmc import conditions, ipmi, log, position
from nova_uniserver.sources.bmc.entries import Entry, Event, dated_errors

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# Raise it when the decoders change an entry's event or time: old entries would be new.
_DECODERS = 1
# A poll is followed by a pause so many times as long, which bounds the BMC's load.
_PAUSE = 20
_LONGEST_PAUSE, _LONGEST_BACKOFF = 3600.0, 7 * DAY
_FULL = "the log is full, so new errors are lost; save it and clear it"
_UNPROVEN = (
    "the log has never shown such an error; if the firmware does log them, name the "
    f"component in [{GROUP}] watches"
)
_SILENCED = "the firmware has stopped logging them; replace the part, or reboot"


class BmcSource:
    name = "bmc"
    components = (Component.MEMORY, Component.CPU, Component.PCIE)
    survives_reboot = True
    overlaps = True
    may_be_late = True
    timeout = 3 * log.STATUS_TIMEOUT + log.LIST_TIMEOUT

    def __init__(self, settings: SourceSettings) -> None:
        self._settings = settings
        self.optional = self.name not in settings.enabled and not settings.bmc.redfish
        self._log = _open(settings)
        self._identity = f"{_DECODERS} {self._log.identity}"
        #: Those that totals() has last seen.
        self.conditions: Sequence[Condition] = ()
        #: The last listing, with the status before it and the time of it.
        self._listing: tuple[log.Status, Sequence[Entry], float] | None = None
        #: How the last poll of the BMC went, which stands until the next.
        self._last: Reading | SourceError | None = None
        self._polled, self._answered = -math.inf, -math.inf
        self._pause = 0.0
        self._sudoers: list[int] = []

    def history(self) -> Sequence[DatedError]:
        return dated_errors(self._list()[1])

    def totals(self) -> Sequence[ErrorCount]:
        entries = self._list()[1]
        self.conditions = _old_conditions(entries)
        return add_up(each.error for each in dated_errors(entries))

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        """Return what the log has gained. Between two polls of the BMC, nothing."""
        last = self._last
        if not self._is_due(now):
            if isinstance(last, SourceError):
                raise last.with_traceback(None)
            if last and cursor == last.cursor:
                return last
        self._polled, self._sudoers = now, self._sudoers_times()
        began, interval = clock.monotonic(), self._settings.bmc.interval
        try:
            reading = self._compare(cursor, *self._list(), now)
        except SourceError as error:
            unused = self.optional and cursor is None
            longer = min(
                2 * self._pause, _LONGEST_BACKOFF if unused else _LONGEST_PAUSE
            )
            patient = unused or isinstance(error, log.Refused)
            futile = patient and isinstance(last, SourceError)
            self._pause = max(interval, longer if futile else 0)
            # A host that has never used its BMC gets no alert from it.
            self._last = NothingToRead(str(error)) if unused else error
            raise self._last from None
        # An operator who asks for short intervals gets them.
        rest = min(_PAUSE * (clock.monotonic() - began), 12 * interval, _LONGEST_PAUSE)
        self._pause, self._answered = max(interval, rest), now
        self._last = dataclasses.replace(
            reading, errors=(), earliest=math.inf, replaced=(), crash_causes=()
        )
        return reading

    def _is_due(self, now: float) -> bool:
        failed = isinstance(self._last, SourceError)
        if failed and self._sudoers != self._sudoers_times():
            return True
        return not 0 <= now - self._polled < self._pause

    def _sudoers_times(self) -> list[int]:
        """Return when sudo's rules were changed, which any user can see."""
        times = []
        for name in ("/etc/sudoers", "/etc/sudoers.d"):
            with contextlib.suppress(OSError):
                times.append(Path(name).stat().st_mtime_ns)
        return times

    def _list(self) -> tuple[log.Status, Sequence[Entry]]:
        """Return the log. It is listed only if its status has changed, and daily."""
        status, now = self._log.status(), clock.monotonic()
        known = self._listing
        if not known or known[0] != status or now - known[2] > DAY:
            self._listing = known = status, self._log.entries(status), now
        return status, known[1]

    def _compare(
        self,
        cursor: Cursor | None,
        status: log.Status,
        entries: Sequence[Entry],
        now: float,
    ) -> Reading:
        before = cursor if cursor and cursor.get("log") == self._identity else {}
        new, seen = position.advance(before.get("seen", {}), entries)
        boot = BOOT_ID.read_text().strip()
        held = decode_conditions(before.get("conditions", ()))
        if before:
            ended = conditions.UNTIL_REBOOT if before["boot"] != boot else ()
            lasting = [each for each in held if each.code not in ended]
            holding = conditions.follow(lasting, new, are_new=True)
        else:
            new, holding = [], _old_conditions(entries)
        errors = [each.error for each in dated_errors(new)]
        cards = [each for each in errors if each.component is Component.PCIE]
        if cards and self._guests_have_devices():
            errors = [each for each in errors if each.component is not Component.PCIE]
            doubts = [
                conditions.condition(conditions.PASSTHROUGH, e.part) for e in cards
            ]
            holding = conditions.bounded([*holding, *doubts])
        # A reset drops the cursor, but what the log has proved stays true.
        known = before or (self._last.cursor if isinstance(self._last, Reading) else {})
        proven = {*known.get("proven", ()), *_proven(entries)}
        # IPMI does not say whether a full log overwrites. One that still moves does.
        end = f"{entries[-1].id} {entries[-1].time}" if status.full and entries else ""
        moved = bool(end and known.get("end") and known["end"] != end)
        wraps = moved or known.get("wraps", False)
        after = {
            "log": self._identity,
            "seen": seen,
            "boot": boot,
            "conditions": encode_conditions(holding),
            "proven": sorted(proven),
            "end": "" if wraps else end,
            "wraps": wraps,
            "changed": now if new or not before else before["changed"],
        }
        full = status.full and not wraps
        unwatched = self._unwatched(proven, holding, full=full)
        return Reading(
            errors,
            after,
            faults=[_FULL] if full else [],
            conditions=holding,
            watches=[each for each in self.components if each not in unwatched],
            unwatched=unwatched,
            earliest=self._earliest(new, before, now) if errors else math.inf,
            replaced=_repaired_fans(held, holding),
            crash_causes=_crash_causes(new),
        )

    def _earliest(self, new: Sequence[Entry], before: Cursor, now: float) -> float:
        """Return when the new entries can have been logged first, by the host's clock.

        That is the last poll, whose time a restart loses.
        """
        if self._answered > -math.inf:
            return self._answered
        dates = [each.time for each in new if each.time is not None]
        return float(max(before["changed"], min([now - DAY, *dates])))

    def _unwatched(
        self, proven: Collection[str], holding: Sequence[Condition], *, full: bool
    ) -> dict[Component, str]:
        codes = {each.code for each in holding}
        if full or conditions.LOGGING_DISABLED in codes:
            why = _FULL if full else "the BMC has stopped all logging; enable it"
            return dict.fromkeys(self.components, why)
        watched = {*proven, *self._settings.bmc.watches}
        found = {each: _UNPROVEN for each in self.components if each not in watched}
        if conditions.LOGGING_LIMIT in codes:
            found[Component.MEMORY] = _SILENCED
        return found

    def _guests_have_devices(self) -> bool:
        """Tell whether a guest can cause PCIe errors. The log hardly tells whose."""
        bus = self._settings.sysfs_root / "bus"
        found = bus.glob("pci/drivers/*vfio*/*:*"), bus.glob("mdev/devices/*")
        return any(itertools.chain(*found))


def _open(settings: SourceSettings) -> log.EventLog:
    if not settings.bmc.redfish:
        return ipmi.IpmiLog(settings.bmc.ipmitool_command)
    from nova_uniserver.sources.bmc import redfish

    return redfish.RedfishLog(settings.bmc.redfish)


def _old_conditions(entries: Sequence[Entry]) -> list[Condition]:
    recent = conditions.since_boot(entries, psutil.boot_time())
    return conditions.follow((), recent, are_new=False)


def _proven(entries: Sequence[Entry]) -> set[str]:
    """Return the components whose errors the log has been seen to get.

    Many firmwares log a DIMM's uncorrected errors, and none of its corrected ones.
    """
    found = set()
    for entry in entries:
        if entry.event is Event.LOGGING_LIMIT and entry.asserted:
            found.add(Component.MEMORY.value)
        elif (error := entry.error) and entry.event is not Event.MEMORY_UNCORRECTED:
            found.add(error.component.value)
    return found


def _repaired_fans(held: Sequence[Condition], now: Sequence[Condition]) -> list[str]:
    """Return the sensors that have enough fans again. That needs no probation."""
    return [c.part for c in held if c.code == conditions.NO_COOLING and c not in now]


def _crash_causes(new: Sequence[Entry]) -> list[str]:
    """Return each cause once, the latest last."""
    causes = [each.crash_cause for each in reversed(new) if each.crash_cause]
    return list(dict.fromkeys(causes))[::-1]
