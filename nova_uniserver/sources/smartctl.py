"""Runs smartctl, and reads a disk's counters from its JSON."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nova_uniserver import programs
from nova_uniserver.policy.errors import Severity
from nova_uniserver.sources.base import NothingToRead, SourceError

TIMEOUT = 60.0
# Bits of the exit status: a bad command line, and a device that does not open. The
# others tell of the disk's health or its past, which the JSON tells better.
_NO_ANSWER = 0b11
# What we have it exit with for a disk that sleeps.
_ASLEEP = 255
# Vendors reuse these numbers for other things, such as the gigabytes read.
_ATTRIBUTES = {
    5: (Severity.CORRECTED, "realloc|retir|bad_bl"),
    197: (Severity.DEFERRED, "pending"),
    187: (Severity.UNCORRECTED, "unc"),
    198: (Severity.UNCORRECTED, "unc"),
}


@dataclasses.dataclass(frozen=True)
class Disk:
    #: Stays when the disk gets another device name.
    identity: str
    label: str
    counts: Mapping[Severity, int]
    #: By its own verdict.
    failing: bool


def scan(command: Sequence[str]) -> list[list[str]]:
    """The arguments that name each disk."""
    _, answer = _run(command, ["--scan"])
    try:
        found = [_arguments(each) for each in answer.get("devices", ())]
    except (KeyError, TypeError):
        raise SourceError(
            "smartctl --scan: its list of disks is not understood"
        ) from None
    if not found:
        raise NothingToRead("smartctl --scan finds no disk")
    return found


def _arguments(device: Mapping[str, str]) -> list[str]:
    """The scan opens no disk, and takes SATA for SCSI. Told so, smartctl would too."""
    name, kind = device["name"], device["type"]
    return [name] if kind == "scsi" else [name, "-d", kind]


def disk(command: Sequence[str], device: Sequence[str]) -> Disk | None:
    """None if it sleeps, since it is not woken."""
    wishes = ["-i", "-H", "-A", "-l", "error", "-n", f"standby,{_ASLEEP}"]
    place = f"smartctl {' '.join(device)}"
    status, answer = _run(command, [*wishes, *device], place)
    if status == _ASLEEP:
        return None
    try:
        counts = _counts(answer)
        passed = answer.get("smart_status", {}).get("passed")
        if status & _NO_ANSWER or (passed is None and not counts):
            said = (each["string"] for each in answer["smartctl"].get("messages", ()))
            raise SourceError(f"{place}: {'; '.join(said) or 'it has no SMART data'}")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise SourceError(f"{place}: its output is not understood: {error!r}") from None
    serial = str(answer.get("serial_number", ""))
    label = f"{device[0]} (serial {serial})" if serial else " ".join(device)
    return Disk(serial or label, label, counts, failing=passed is False)


def _run(
    command: Sequence[str], arguments: Sequence[str], place: str = "smartctl --scan"
) -> tuple[int, Mapping[str, Any]]:
    try:
        done = programs.run([*command, "-j", *arguments], TIMEOUT)
    except FileNotFoundError:
        raise NothingToRead(f"{command[0]} is not installed") from None
    except OSError as error:
        raise SourceError(f"{command[0]} cannot be run: {error.strerror}") from None
    if done is None:
        raise SourceError(f"{place}: no answer within {TIMEOUT:g} s")
    if not done.stdout.strip():
        why = done.stderr.strip()[:200] or f"it exits with {done.returncode}"
        raise SourceError(f"{place}: its output is empty: {why}")
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise SourceError(f"{place}: its output is cut short, or is not JSON")
    return done.returncode, answer


def _counts(answer: Mapping[str, Any]) -> dict[Severity, int]:
    found: list[tuple[Severity, Any]] = []
    for row in answer.get("ata_smart_attributes", {}).get("table", ()):
        severity, names = _ATTRIBUTES.get(row["id"], (None, ""))
        if severity and re.search(names, row["name"].lower()):
            found.append((severity, _unpacked(row["raw"]["string"])))
    if log := answer.get("nvme_smart_health_information_log"):
        found.append((Severity.UNCORRECTED, log["media_errors"]))
    if "scsi_grown_defect_list" in answer:
        found.append((Severity.CORRECTED, answer["scsi_grown_defect_list"]))
    if pages := answer.get("scsi_error_counter_log"):
        lost = (each["total_uncorrected_errors"] for each in pages.values())
        found.append((Severity.UNCORRECTED, sum(lost)))
    counts: dict[Severity, int] = {}
    for severity, count in found:
        # Attributes 187 and 198 can count the same sector.
        counts[severity] = max(counts.get(severity, 0), int(count))
    return counts


def _unpacked(raw: str) -> int:
    """Vendors pack other fields above the count. smartctl prints some apart."""
    return int(re.split(r"[ /(]", raw.strip())[0], 0) & 0xFFFF
