"""The disks' own SMART counters and verdicts.

The cursor has an entry for each disk, by its serial number: the highest count of each
severity so far, its device, and its conditions. A disk that has never answered is
known by its device. A failing disk keeps its entry until a new disk takes its place.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Severity
from nova_uniserver.sources import smart_data, smartctl
from nova_uniserver.sources.base import (
    Cursor,
    Incomplete,
    NothingToRead,
    Reading,
    SourceError,
    decode_conditions,
    encode_conditions,
)
from nova_uniserver.sources.smart_data import Disk

_AT_ONCE = 4
# Each refusal by sudo doubles the time to the next try, up to this many intervals.
_MAX_BACKOFF = 168
# A disk is dead after this many polls without an answer.
_DEAD_AFTER = 2
_DEAD = ("no_answer", "the disk does not answer")
_NO_DATA = (
    "no disk has SMART data; name those behind a RAID controller in "
    "[uniserver_sources] smart_device"
)

#: By device: its disk, or None if that sleeps, or why there is no answer.
_Answers = Mapping[str, Disk | SourceError | None]
_Entry = Mapping[str, Any]


class SmartSource:
    name = "smart"
    components = (Component.DISK,)
    survives_reboot = True
    #: A scan and many disks take far longer than a read of sysfs.
    timeout = 3 * smartctl.TIMEOUT

    def __init__(self, settings: SourceSettings) -> None:
        self.optional = self.name not in settings.enabled
        self._settings = settings
        #: Those that totals() has last seen.
        self.conditions: Sequence[Condition] = ()
        self._last_query = -math.inf
        self._had_cursor = False
        #: The last cursor, for the failing disks that a reset must not forget.
        self._entries: Cursor = {}
        #: How the last poll of the disks went, which stands until the next.
        self._last: Reading | SourceError | None = None
        self._backoff = 1
        self._sudoers: list[int] = []

    def totals(self) -> Sequence[ErrorCount]:
        answers = self._query_disks()
        disks = _disks(answers).values()
        self.conditions = [each for disk in disks for each in disk.conditions]
        rows = [
            ErrorCount(Component.DISK, severity, count, disk.label)
            for disk in disks
            for severity, count in disk.counts.items()
            if count
        ]
        if _sees_a_disk(answers):
            rows = rows or [ErrorCount(Component.DISK, Severity.CORRECTED, 0)]
        if faults := _faults(answers, expected=()):
            raise Incomplete(rows, faults)
        if not rows:
            raise NothingToRead(_NO_DATA)
        return rows

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        """Return the disks' new errors and conditions.

        Disks are queried rarely, because that can raise a RAID controller's count.
        """
        reset = cursor is None and (self._had_cursor or isinstance(self._last, Reading))
        self._had_cursor = cursor is not None
        self._entries = cursor or self._entries
        if not reset and not self._is_due(now):
            if isinstance(self._last, SourceError):
                raise self._last.with_traceback(None)
            if self._last is not None and cursor is not None:
                return dataclasses.replace(
                    self._last, errors=(), cursor=cursor, replaced=()
                )
        self._last_query, self._sudoers = now, self._sudoers_times()
        try:
            self._last = self._compare(cursor, self._query_disks())
        except SourceError as error:
            refused = isinstance(error, smartctl.NotAllowed)
            never_worked = self.optional and cursor is None
            longer = min(2 * self._backoff, _MAX_BACKOFF)
            self._last, self._backoff = error, longer if refused and never_worked else 1
            raise
        self._backoff, self._entries = 1, self._last.cursor
        return self._last

    def _is_due(self, now: float) -> bool:
        refused = isinstance(self._last, smartctl.NotAllowed)
        if refused and self._sudoers != self._sudoers_times():
            return True
        interval = self._backoff * self._settings.smart_interval
        return not 0 <= now - self._last_query < interval

    def _sudoers_times(self) -> list[int]:
        """Return when sudo's rules were changed, which any user can see."""
        times = []
        for name in ("sudoers", "sudoers.d") * self._settings.reads_this_machine:
            with contextlib.suppress(OSError):
                times.append(Path("/etc", name).stat().st_mtime_ns)
        return times

    def _query_disks(self) -> _Answers:
        command = self._settings.smartctl_command

        def query(device: Sequence[str]) -> Disk | SourceError | None:
            try:
                return smartctl.read_disk(command, device)
            except NothingToRead as error:
                return error
            except SourceError as error:
                offline = self._attachment(device).is_offline()
                return smartctl.Unresponsive(str(error)) if offline else error

        named = self._settings.smart_devices
        # Tenants' volumes come and go, and say nothing about this host.
        devices = named or [
            each
            for each in smartctl.scan(command)
            if not self._attachment(each).is_remote()
        ]
        if not devices:
            raise NothingToRead(_NO_DATA)
        # One rule of sudo covers all that the scan finds, and each refusal is logged.
        answers = [] if named else [query(devices[0])]
        if not any(isinstance(each, NothingToRead) for each in answers):
            with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
                answers += pool.map(query, devices[len(answers) :])
        lacks = [each for each in answers if isinstance(each, NothingToRead)]
        if len(lacks) == len(answers):
            raise lacks[0]
        return dict(zip(map(" ".join, devices), answers, strict=True))

    def _attachment(self, device: Sequence[str]) -> smartctl.Attachment:
        return smartctl.Attachment(self._settings.sysfs_root, device)

    def _compare(self, cursor: Cursor | None, answers: _Answers) -> Reading:
        known = cursor or {
            key: entry
            for key, entry in self._entries.items()
            if _is_failing(entry) and not _is_gone(entry, answers)
        }
        expected = [entry.get("device") for entry in known.values()]
        faults = _faults(
            answers, [*answers] if self._settings.smart_devices else expected
        )
        sees = _sees_a_disk(answers)
        if not (sees or faults or known):
            raise NothingToRead(_NO_DATA)
        entries, errors = {}, []
        for device, disk in _disks(answers).items():
            before = known.get(disk.identity, {})
            errors += _new_errors(disk, before)
            entries[disk.identity] = _entry(disk, device, before)
        unseen = {key: entry for key, entry in known.items() if key not in entries}
        new = [name for name, d in _disks(answers).items() if d.identity not in known]
        followed, replaced = _follow(unseen, answers, new)
        for key, entry in followed.items():
            entries.setdefault(key, self._count_silence(entry, answers))
            if _is_failing(entry) and _is_gone(entry, answers):
                faults.append(
                    f"{entry.get('label', key)} was failing and is gone; put in a new "
                    "disk, or run nova-uniserver reset"
                )
        conditions = [
            each for key, entry in entries.items() for each in _conditions(key, entry)
        ]
        why = {} if sees else {Component.DISK: faults[0] if faults else _NO_DATA}
        return Reading(
            errors, entries, faults, conditions, unwatched=why, replaced=replaced
        )

    def _count_silence(self, entry: _Entry, answers: _Answers) -> _Entry:
        """Return the entry of a disk without data, with this poll counted."""
        device, silent = entry.get("device", ""), entry.get("silent", 0)
        if device not in answers or silent >= _DEAD_AFTER:
            return entry
        if answers[device] is None:
            return {**entry, "silent": 0}
        # A bridge that lacks a command, or a second path that is down, is silent too.
        proven = "label" in entry or self._attachment(device.split(" ")).is_direct()
        if proven and isinstance(answers[device], smartctl.Unresponsive):
            return {**entry, "silent": silent + 1}
        return entry


def _disks(answers: _Answers) -> dict[str, Disk]:
    """Return the disks by device. One with two paths keeps the first."""
    found: dict[str, tuple[str, Disk]] = {}
    for device, answer in answers.items():
        if isinstance(answer, Disk):
            found.setdefault(answer.identity, (device, answer))
    return dict(found.values())


def _sees_a_disk(answers: _Answers) -> bool:
    return not all(isinstance(each, SourceError) for each in answers.values())


def _faults(answers: _Answers, expected: Sequence[object]) -> list[str]:
    """Return the causes. A lack of SMART data is one only on the expected devices."""
    return [
        str(answer)
        for device, answer in answers.items()
        if isinstance(answer, SourceError)
        and (device in expected or not isinstance(answer, smartctl.NoSmartData))
    ]


def _highest(disk: Disk, before: _Entry) -> dict[Severity, int]:
    """Return the earlier counts that came from the same counters as these."""
    vendors = before.get("vendor_attributes", {})
    return {
        severity: before[severity]
        for severity in Severity
        if severity in before
        and (
            severity not in disk.counts
            or vendors.get(severity) == disk.vendor_attributes.get(severity)
        )
    }


def _new_errors(disk: Disk, before: _Entry) -> list[ErrorCount]:
    """Return what is above the highest count so far, since 197 and 198 also fall."""
    return [
        ErrorCount(
            Component.DISK, severity, disk.counts[severity] - highest, disk.label
        )
        for severity, highest in _highest(disk, before).items()
        if disk.counts.get(severity, 0) > highest
    ]


def _entry(disk: Disk, device: str, before: _Entry) -> _Entry:
    counts = _highest(disk, before)
    for severity, count in disk.counts.items():
        # Without a serial number, a fall of these counts may be a new disk.
        same = disk.serial or severity is not Severity.CORRECTED
        counts[severity] = max(count, counts.get(severity, 0)) if same else count
    conditions = {each.code: each for each in disk.conditions}
    if not disk.has_verdict:
        last = _conditions(disk.label, {**before, "silent": 0})
        conditions = {each.code: each for each in last if each.failing} | conditions
    return {
        **{severity.value: count for severity, count in counts.items()},
        "vendor_attributes": {s.value: v for s, v in disk.vendor_attributes.items()},
        "device": device,
        "label": disk.label,
        "earlier_labels": sorted(_labels(before) - {disk.label}),
        "conditions": encode_conditions(conditions.values()),
    }


def _follow(
    unseen: Mapping[str, _Entry], answers: _Answers, new: Sequence[str]
) -> tuple[dict[str, _Entry], list[str]]:
    """Return the entries of the disks without data, and the labels of replaced disks.

    Names change at a reboot or a hot swap. So a device stands for the disk that was
    last there, or else for a failing disk that is gone. That disk has been replaced
    only if it cannot be the one that answers now, or one of those that do not.
    """
    kept, replaced = dict(unseen), []
    silent = [
        device
        for device, answer in answers.items()
        if answer is None or isinstance(answer, smartctl.Unresponsive)
    ]
    places = {entry.get("device"): key for key, entry in kept.items()}
    for device in sorted([*new, *silent], key=lambda each: each not in places):
        gone = (k for k, e in kept.items() if _is_failing(e) and _is_gone(e, answers))
        key = places.get(device) or next(gone, None)
        answer = answers[device]
        if not isinstance(answer, Disk):
            key = key or device
            kept[key] = {**kept.get(key, {}), "device": device}
        elif key:
            had_serial = kept[key].get("label", key) != key
            if had_serial and not answer.serial:
                continue
            if had_serial and all(each in places for each in silent):
                replaced += sorted(_labels(kept[key]))
            kept[key] = _only_counts(kept[key])
    for key, entry in kept.items():
        if _is_gone(entry, answers) and not _is_failing(entry):
            kept[key] = _only_counts(entry)
        elif isinstance(answers.get(entry.get("device", "")), Disk):
            kept[key] = {**entry, "device": ""}
    return kept, replaced


def _labels(entry: _Entry) -> set[str]:
    """Return each label that the disk has had, since it contains the device's name."""
    return {entry.get("label", ""), *entry.get("earlier_labels", ())} - {""}


def _only_counts(entry: _Entry) -> _Entry:
    """Return what is kept of a disk that has left. If it returns, it is not new."""
    lasting = {*Severity, "vendor_attributes"}
    return {name: entry[name] for name in entry if name in lasting}


def _is_gone(entry: _Entry, answers: _Answers) -> bool:
    """Tell whether the disk's device is missing, or belongs to another disk."""
    device = entry.get("device", "")
    return device not in answers or isinstance(
        answers[device], Disk | smartctl.NoDevice
    )


def _is_failing(entry: _Entry) -> bool:
    return any(each.failing for each in _conditions("", entry))


def _conditions(name: str, entry: _Entry) -> list[Condition]:
    label = entry.get("label", name)
    found = list(decode_conditions(entry.get("conditions", ())))
    if entry.get("silent", 0) >= _DEAD_AFTER:
        found.append(smart_data.condition(label, _DEAD))
    return found
