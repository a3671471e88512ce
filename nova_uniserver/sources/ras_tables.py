"""What the rows of each of rasdaemon's tables mean."""

import dataclasses
import mmap
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.sources import machine_checks, pcie, places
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
    #: Columns that tell the place. They are None in a row that is only counted.
    place: tuple[str, ...] = ()


def _memory_controller(row: Row, rows: int, context: Context) -> ErrorCount | None:
    severity, count = _severity(row), _whole(row, "err_count")
    if count < 0:
        raise ValueError(f"err_count {count} is negative")
    # Before it had Deferred, rasdaemon stored the kernel's Fatal as Info. Only the
    # firmware's reports, which begin with APEI, can really be Info.
    if not severity and not context.has_deferred():
        lost = str(row["err_msg"]).lower().startswith(_BEYOND_ECC)
        if str(row["driver_detail"]).startswith("APEI") and not lost:
            raise Ambiguous(
                f"the firmware's report on {row['label'] or 'the memory'} is stored as "
                "Info, as rasdaemon before 0.8.3 also stores a fatal error; it is not "
                "counted, so look in the BMC's event log"
            )
        severity = _UNCORRECTED
    place = places.from_edac(
        str(row["driver_detail"] or ""), row["address"] or 0, row["grain"]
    )
    return _error(Component.MEMORY, severity, count * rows, row["label"], place)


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
    known = {name: value for name, value in row.items() if isinstance(value, int)}
    check = machine_checks.MachineCheck(
        _whole(row, "status"),
        known.get("addr"),
        known.get("misc"),
        row["cpuvendor"] in machine_checks.AMD_VENDORS,
        known.get("bank"),
        str(row["bank_name"] or ""),
        known.get("socketid"),
        known.get("mcgcap"),
    )
    error = machine_checks.decode(check)
    return error and dataclasses.replace(error, count=error.count * rows)


def _firmware(row: Row, rows: int, context: Context) -> ErrorCount | None:
    """Count one error for each row. The column error_count is a sequence number."""
    if row["severity"] not in _CPER_SEVERITIES:
        raise ValueError(f"severity {reprlib.repr(row['severity'])} is unknown")
    severity = _CPER_SEVERITIES[row["severity"]]
    place = places.from_cper(row["cper_data"], row["address"])
    return _error(Component.MEMORY, severity, rows, row["fru_text"], place)


def _poisoned_page(row: Row, rows: int, context: Context) -> ErrorCount | None:
    frame = re.fullmatch(r"0x[0-9a-f]{1,16}", str(row["pfn"]))
    address = places.physical(frame and int(frame[0], 16) * mmap.PAGESIZE)
    place = None if address is None else Place(address=address)
    return _error(Component.MEMORY, _UNCORRECTED, rows, "", place)


TABLES = {
    "mc_event": RasTable(
        ("err_type", "err_count"),
        ("label", "driver_detail", "err_msg"),
        _memory_controller,
        {"driver_detail": 4, "err_msg": max(map(len, _BEYOND_ECC))},
        place=("address", "grain", "driver_detail"),
    ),
    "aer_event": RasTable(("err_type",), ("dev_name", "err_msg"), _pcie),
    "extlog_event": RasTable(
        ("severity",), ("fru_text",), _firmware, place=("address", "cper_data")
    ),
    "mce_record": RasTable(
        ("status",),
        ("cpuvendor", "bank", "bank_name", "socketid", "mcgcap"),
        _machine_check,
        place=("addr", "misc"),
    ),
    "memory_failure_event": RasTable((), (), _poisoned_page, place=("pfn",)),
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
    component: Component,
    severity: Severity | None,
    count: int,
    part: object,
    place: Place | None = None,
) -> ErrorCount | None:
    name = str(part or "").strip()
    # The kernel's words for an error that it cannot place.
    name = "" if name in ("unknown memory", "any memory") else name
    return ErrorCount(component, severity, count, name, place) if severity else None
