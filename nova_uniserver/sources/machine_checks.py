"""Decodes the registers of an x86 machine check."""

import dataclasses

from nova_uniserver.policy.errors import Component, ErrorCount, Place, Severity
from nova_uniserver.sources import places

#: The kernel's numbers for AMD and Hygon.
AMD_VENDORS = (2, 9)
# Bits of the status. On Intel, bit 44 belongs to a count.
_VALID, _UC, _MISCV, _ADDRV = 1 << 63, 1 << 61, 1 << 59, 1 << 58
_AMD_DEFERRED = 1 << 44
_INTEL_COUNT_SHIFT, _INTEL_COUNT_MASK = 38, 0x7FFF
# The bit of MCG_CAP that says that an Intel CPU has that count.
_CMCI = 1 << 10
# The address mode, in Intel's MISC, of a physical address.
_PHYSICAL = 2
# The kernel makes up a record in the second bank for the firmware's memory errors.
_THERMAL_BANK, _FIRMWARE_BANK = 128, 255


@dataclasses.dataclass(frozen=True)
class MachineCheck:
    """One record. None stands for what the log does not say."""

    status: int
    address: int | None = None
    misc: int | None = None
    amd: bool = False
    bank: int | None = None
    #: On AMD's Zen, only this name tells a memory controller from other banks.
    bank_name: str = ""
    socket: int | None = None
    mcgcap: int | None = None


def decode(check: MachineCheck) -> ErrorCount | None:
    """Return the errors that the record stands for, or None if it is no error."""
    status = check.status
    if not status & _VALID or check.bank == _THERMAL_BANK:
        return None
    severity, count = Severity.CORRECTED, 1
    if status & _UC:
        severity = Severity.UNCORRECTED
    elif check.amd:
        severity = Severity.DEFERRED if status & _AMD_DEFERRED else severity
    elif not check.mcgcap or check.mcgcap & _CMCI:
        count = max(1, status >> _INTEL_COUNT_SHIFT & _INTEL_COUNT_MASK)
    if _is_memory(check):
        return ErrorCount(Component.MEMORY, severity, count, place=_place(check))
    part = "" if check.socket is None else f"socket {check.socket}"
    return ErrorCount(Component.CPU, severity, count, part)


def _is_memory(check: MachineCheck) -> bool:
    if check.bank == _FIRMWARE_BANK:
        return True
    if check.amd:
        northbridge_ecc = check.bank == 4 and check.status >> 16 & 0x1F == 8
        return _is_zen_controller(check) or northbridge_ecc
    return check.status & 0xEF80 in (0x0080, 0x0280)


def _is_zen_controller(check: MachineCheck) -> bool:
    return check.bank_name.startswith("Unified Memory Controller")


def _place(check: MachineCheck) -> Place | None:
    """Return the place, with an address only where the kernel would use it too."""
    if not check.status & _ADDRV or not check.address:
        return None
    if check.bank == _FIRMWARE_BANK or (check.amd and not _is_zen_controller(check)):
        address = places.physical(check.address)
    elif check.amd:
        # This address counts within one channel. It tells the cell, but not the page.
        where = f"socket {check.socket} controller {check.bank}"
        return Place(f"{where} normalized address {check.address % 2**56:#x}", 0, 0)
    elif check.status & _MISCV and check.misc and check.misc >> 6 & 7 == _PHYSICAL:
        vague = check.misc & 0x3F
        address = places.physical(check.address >> vague << vague, vague)
    else:
        return None
    return None if address is None else Place(address=address)
