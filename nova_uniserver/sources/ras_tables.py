"""What the rows of each of rasdaemon's tables mean."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.sources import pcie
from nova_uniserver.sources.pcie import GuestAccess

Row = Mapping[str, Any]

_CORRECTED, _UNCORRECTED = Severity.CORRECTED, Severity.UNCORRECTED
# None is no error.
_TYPES = {
    "corrected": _CORRECTED,
    "deferred": Severity.DEFERRED,
    "uncorrected": _UNCORRECTED,
    "uncorrected (non-fatal)": _UNCORRECTED,
    "uncorrected (fatal)": _UNCORRECTED,
    "fatal": _UNCORRECTED,
    "info": None,
}
# UEFI's: recoverable, fatal, corrected and informational.
_CPER_SEVERITIES = {0: _UNCORRECTED, 1: _UNCORRECTED, 2: _CORRECTED, 3: None}
# Bits of a machine check's status. On Intel, bit 44 belongs to a count.
_VALID, _UC, _AMD_DEFERRED = 1 << 63, 1 << 61, 1 << 44
_AMD_VENDORS = (2, 9)
_INTEL_COUNT_SHIFT, _INTEL_COUNT_MASK = 38, 0x7FFF
# The bit of MCG_CAP that says that an Intel CPU has that count.
_CMCI = 1 << 10
# The kernel makes up a record in the second bank for the firmware's memory errors.
_THERMAL_BANK, _FIRMWARE_BANK = 128, 255
# The firmware's types of memory error that ECC cannot correct, as ghes_edac names them.
_BEYOND_ECC = ("multi-bit ecc", "scrub uncorrected error")


class Ambiguous(ValueError):
    """The row may or may not be an error, so an operator must check it."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What the meaning of a row depends on, besides the row."""

    #: By PCI address, for the devices that a guest can reach.
    guest_access: Mapping[str, GuestAccess]
    #: Tells whether this rasdaemon is known to have the type Deferred (0.8.3).
    has_deferred: Callable[[], bool]


@dataclasses.dataclass(frozen=True)
class RasTable:
    #: Rows that agree in these columns are read as one.
    needed: tuple[str, ...]
    #: Likewise, but some versions lack them.
    optional: tuple[str, ...]
    #: Takes those columns and the number of such rows. Raises ValueError.
    meaning: Callable[[Row, int, Context], ErrorCount | None]
    #: Columns of which only this many characters matter. The rest differs in each row.
    prefixes: Mapping[str, int] = dataclasses.field(default_factory=dict)


def _memory_controller(row: Row, rows: int, context: Context) -> ErrorCount | None:
    severity, count = _severity(row), _whole(row, "err_count")
    if count < 0:
        raise ValueError(f"err_count {count} is negative")
    # Before it had Deferred, rasdaemon stored the kernel's Fatal as Info. Only the
    # firmware's reports, which begin with APEI, can really be Info.
    if not severity and not context.has_deferred():
        lost = str(row["err_msg"]).lower().startswith(_BEYOND_ECC)
        if row["driver_detail"] == "APEI" and not lost:
            raise Ambiguous(
                f"the firmware's report on {row['label'] or 'the memory'} is stored as "
                "Info, as rasdaemon before 0.8.3 also stores a fatal error; it is not "
                "counted, so look in the BMC's event log"
            )
        severity = _UNCORRECTED
    return _error(Component.MEMORY, severity, count * rows, row["label"])


def _pcie(row: Row, rows: int, context: Context) -> ErrorCount | None:
    severity, device = _severity(row), row["dev_name"]
    kinds = str(row["err_msg"] or "").partition(" TLP Header:")[0].split(",")
    # Releases before 0.6.2 store a corrected error as Fatal, and name bit 13 wrongly.
    if device is None and row["err_type"] == "Fatal":
        severity = _CORRECTED
        kinds = [each for each in kinds if each.strip() != "Flow Control Protocol"]
    # A row without a name may be of any device.
    reach = context.guest_access
    devices = [reach.get(device, GuestAccess.NONE)] if device else reach.values()
    access, corrected = max(devices, default=GuestAccess.NONE), severity is _CORRECTED
    if not any(pcie.is_hardware_error(k, access, corrected=corrected) for k in kinds):
        return None
    return _error(Component.PCIE, severity, rows, device)


def _machine_check(row: Row, rows: int, context: Context) -> ErrorCount | None:
    status, bank = _whole(row, "status"), str(row["bank_name"] or "")
    if not status & _VALID or row["bank"] == _THERMAL_BANK:
        return None
    amd = row["cpuvendor"] in _AMD_VENDORS
    severity = _UNCORRECTED if status & _UC else _CORRECTED
    if amd and status & _AMD_DEFERRED and not status & _UC:
        severity = Severity.DEFERRED
    if row["bank"] == _FIRMWARE_BANK:
        memory = True
    elif amd:
        northbridge_ecc = row["bank"] == 4 and status >> 16 & 0x1F == 8
        memory = bank.startswith("Unified Memory Controller") or northbridge_ecc
    else:
        memory = status & 0xEF80 in (0x0080, 0x0280)
    if not amd and severity is _CORRECTED and _has_count(row):
        rows *= max(1, status >> _INTEL_COUNT_SHIFT & _INTEL_COUNT_MASK)
    part = "" if memory or row["socketid"] is None else f"socket {row['socketid']}"
    return _error(Component.MEMORY if memory else Component.CPU, severity, rows, part)


def _has_count(row: Row) -> bool:
    return not row["mcgcap"] or bool(_whole(row, "mcgcap") & _CMCI)


def _firmware(row: Row, rows: int, context: Context) -> ErrorCount | None:
    """Count one error for each row. The column error_count is a sequence number."""
    if row["severity"] not in _CPER_SEVERITIES:
        raise ValueError(f"severity {reprlib.repr(row['severity'])} is unknown")
    severity = _CPER_SEVERITIES[row["severity"]]
    return _error(Component.MEMORY, severity, rows, row["fru_text"])


def _poisoned_page(row: Row, rows: int, context: Context) -> ErrorCount | None:
    return _error(Component.MEMORY, _UNCORRECTED, rows, "")


TABLES = {
    "mc_event": RasTable(
        ("err_type", "err_count"),
        ("label", "driver_detail", "err_msg"),
        _memory_controller,
        {"driver_detail": 4, "err_msg": max(map(len, _BEYOND_ECC))},
    ),
    "aer_event": RasTable(("err_type",), ("dev_name", "err_msg"), _pcie),
    "extlog_event": RasTable(("severity",), ("fru_text",), _firmware),
    "mce_record": RasTable(
        ("status",),
        ("cpuvendor", "bank", "bank_name", "socketid", "mcgcap"),
        _machine_check,
    ),
    "memory_failure_event": RasTable((), (), _poisoned_page),
}


def _severity(row: Row) -> Severity | None:
    try:
        return _TYPES[str(row["err_type"]).strip().lower()]
    except KeyError:
        raise ValueError(
            f"err_type {reprlib.repr(row['err_type'])} is unknown"
        ) from None


def _whole(row: Row, column: str) -> int:
    if not isinstance(value := row[column], int):
        raise ValueError(f"{column} {reprlib.repr(value)} is not a whole number")
    return value


def _error(
    component: Component, severity: Severity | None, count: int, part: object
) -> ErrorCount | None:
    name = str(part or "").strip()
    # The kernel's words for an error that it cannot place.
    name = "" if name in ("unknown memory", "any memory") else name
    return ErrorCount(component, severity, count, name) if severity else None
