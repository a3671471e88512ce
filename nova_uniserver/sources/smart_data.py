"""What smartctl's JSON says about a disk: its counts of errors, and its conditions."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nova_uniserver.policy.errors import Component, Condition, Severity

Answer = Mapping[str, Any]
#: A condition's code and detail.
_Finding = tuple[str, str]

# Vendors reuse these numbers for other things, such as the gigabytes read.
_ATTRIBUTES = {
    5: (Severity.CORRECTED, "realloc|retir|bad_bl"),
    197: (Severity.DEFERRED, "pending"),
    187: (Severity.UNCORRECTED, "unc"),
    198: (Severity.UNCORRECTED, "unc"),
}
# Other names and numbers for the same things, from smartmontools' drivedb.h. Left out
# are rates, blocks that were bad from the factory, and values that pack both kinds.
_VENDOR_ATTRIBUTES = {
    (5, "retried_blk_ct"): Severity.CORRECTED,
    (166, "grown_bad_block_count"): Severity.CORRECTED,
    (166, "later_bad_block_count"): Severity.CORRECTED,
    (166, "total_later_bad_blk_ct"): Severity.CORRECTED,
    (170, "grown_bad_block_ct"): Severity.CORRECTED,
    (170, "grown_bad_blocks"): Severity.CORRECTED,
    (170, "grown_failing_block_ct"): Severity.CORRECTED,
    (197, "ecc_error_count"): Severity.DEFERRED,
    (197, "read_failure_blk_ct"): Severity.DEFERRED,
    (197, "total_unc_read_failures"): Severity.UNCORRECTED,
    (160, "uncorrectable_error_cnt"): Severity.UNCORRECTED,
    (160, "uncorrectable_sectors"): Severity.UNCORRECTED,
    (187, "read_fail_count"): Severity.UNCORRECTED,
    (187, "reported_ue_counts"): Severity.UNCORRECTED,
    (195, "uncorrectable_err_ct"): Severity.UNCORRECTED,
    (195, "uncorrectable_error_cnt"): Severity.UNCORRECTED,
    (198, "offline_uerr_media_scan"): Severity.UNCORRECTED,
}
_WEAR = re.compile(
    r"wearout|wear_level|endurance|end_of_life|life(time)?_?(left|remain|used)"
    r"|remaining_life"
)
_ONLY_AN_ALERT = {"hot", "worn", "pending_sectors", "disk_warning"}
_FAILING = ("disk_failing", "the disk says that it is failing")
_HOT = ("hot", "the disk's temperature is outside its limits")
_WORN = ("worn", "the disk is past its rated endurance; plan to replace it")
# Bits of NVMe's critical_warning.
_NO_SPARE, _TEMPERATURE, _DEGRADED, _READ_ONLY, _NO_BACKUP = 1, 2, 4, 8, 16
# SCSI's additional sense codes, and their qualifiers.
_WARNING, _TEMPERATURES = 0x0B, (0x01, 0x0A, 0x0B, 0x0C, 0x0D)
_ENDURANCE_MET, _FALSE_ALARM = (0x5D, 0x73), (0x5D, 0xFF)


@dataclasses.dataclass(frozen=True)
class Disk:
    #: Stays when the disk gets another device name. Empty if it is unknown.
    serial: str
    label: str
    counts: Mapping[Severity, int]
    #: The vendor's own attributes that are in the counts, by severity.
    vendor_attributes: Mapping[Severity, list[int]]
    conditions: Sequence[Condition]
    #: Without a verdict, an answer is no evidence that the disk is sound.
    has_verdict: bool

    @property
    def identity(self) -> str:
        return self.serial or self.label


def condition(label: str, finding: _Finding = _FAILING) -> Condition:
    code, detail = finding
    return Condition(Component.DISK, code, label, code not in _ONLY_AN_ALERT, detail)


def interpret(answer: Answer, device: Sequence[str]) -> Disk | None:
    """Return what the answer says, or None if it has no SMART data."""
    counts: dict[Severity, int] = {}
    vendors: dict[Severity, list[int]] = {}
    for severity, count, vendor_attribute in _counters(answer):
        # Attributes 187 and 198 can count the same sector.
        counts[severity] = max(counts.get(severity, 0), int(count))
        if vendor_attribute:
            vendors.setdefault(severity, []).append(vendor_attribute)
    passed = answer.get("smart_status", {}).get("passed")
    if passed is None and not counts:
        return None
    serial = str(answer.get("serial_number", ""))
    label = f"{device[0]} (serial {serial})" if serial else " ".join(device)
    findings = dict(_findings(answer, failed=passed is False))
    if pending := counts.get(Severity.DEFERRED):
        findings["pending_sectors"] = (
            f"sectors that the disk cannot read now: {pending}"
        )
    conditions = [condition(label, each) for each in findings.items()]
    return Disk(serial, label, counts, vendors, conditions, passed is not None)


def _attributes(answer: Answer) -> Sequence[Answer]:
    return list(answer.get("ata_smart_attributes", {}).get("table", ()))


def _counters(answer: Answer) -> Iterator[tuple[Severity, Any, int | None]]:
    """Yield each counter's severity and value, and its number if it is a vendor's."""
    for row in _attributes(answer):
        number, name = row["id"], row["name"].lower()
        severity, names = _ATTRIBUTES.get(number, (None, ""))
        if severity and re.search(names, name):
            yield severity, _unpacked(row["raw"]["string"]), None
        elif severity := _VENDOR_ATTRIBUTES.get((number, name)):
            yield severity, _unpacked(row["raw"]["string"]), number
    if log := answer.get("nvme_smart_health_information_log"):
        yield Severity.UNCORRECTED, log["media_errors"], None
    if "scsi_grown_defect_list" in answer:
        yield Severity.CORRECTED, answer["scsi_grown_defect_list"], None
    if pages := answer.get("scsi_error_counter_log"):
        lost = (each["total_uncorrected_errors"] for each in pages.values())
        yield Severity.UNCORRECTED, sum(lost), None


def _unpacked(raw: str) -> int:
    """Vendors pack other fields above the count. smartctl prints some apart."""
    return int(re.split(r"[ /(]", raw.strip())[0], 0) & 0xFFFF


def _findings(answer: Answer, *, failed: bool) -> list[_Finding]:
    """Return the disk's conditions. A failed verdict may have a mild cause."""
    status = answer.get("smart_status", {})
    log = answer.get("nvme_smart_health_information_log", {})
    warning = log.get("critical_warning", status.get("nvme", {}).get("value", 0))
    found = list(_nvme(warning, log))
    if failed and "scsi" in status:
        found.append(_scsi(status["scsi"]))
    elif failed:
        found += [_ata(row["name"]) for row in _attributes(answer) if _explains(row)]
    if failed and not found:
        found.append(_FAILING)
    used = answer.get("scsi_percentage_used_endurance_indicator", 0)
    return found + [_WORN] * (max(used, log.get("percentage_used", 0)) >= 100)


def _explains(row: Answer) -> bool:
    """Tell whether the attribute fails an ATA verdict. One of old age never does."""
    prefailure = row.get("flags", {}).get("prefailure")
    return bool(prefailure) and row.get("when_failed") == "now"


def _nvme(warning: int, log: Answer) -> Iterator[_Finding]:
    spare = log.get("available_spare")
    below = spare is not None and spare < log.get("available_spare_threshold", 0)
    if warning & _NO_SPARE or below:
        yield "no_spare", "the disk's spare capacity is below its threshold"
    if warning & _TEMPERATURE:
        yield _HOT
    if warning & _DEGRADED:
        intact = spare == 100 and not log["media_errors"]
        yield _WORN if intact and log.get("percentage_used", 0) >= 100 else _FAILING
    if warning & _READ_ONLY:
        yield "read_only", "the disk has made itself read-only"
    if warning & _NO_BACKUP:
        yield "backup_failed", "the disk cannot save its cache if the power fails"
    if warning >= 2 * _NO_BACKUP:
        yield _FAILING


def _ata(name: str) -> _Finding:
    """Return what it means that this attribute is at or below its threshold."""
    if re.search("temperature|_temp$", name.lower()):
        return _HOT
    return _WORN if _WEAR.search(name.lower()) else _FAILING


def _scsi(sense: Answer) -> _Finding:
    code = sense.get("asc"), sense.get("ascq")
    if code[0] == _WARNING and code[1] in _TEMPERATURES:
        return _HOT
    if code[0] == _WARNING or code == _FALSE_ALARM:
        return "disk_warning", f"the disk reports: {sense.get('ie_string', code)}"
    return _WORN if code == _ENDURANCE_MET else _FAILING
