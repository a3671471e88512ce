"""Tells the PCIe errors of the hardware from those that a guest or a driver causes."""

import enum
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from nova_uniserver.sources import sysfs

_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GUEST_DRIVERS = re.compile(r"vfio|pci.?stub|pciback")


class GuestAccess(enum.IntEnum):
    """How much a guest can do to a device."""

    NONE = 0
    #: It sends requests through it: a virtual function's parent, or a switch above.
    REQUESTS = 1
    #: It can reset the device, and so the link: passed through, or that one's port.
    FULL = 2


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _keys(*errors: tuple[str, ...]) -> set[str]:
    return {_key(name) for names in errors for name in names}


# The names are the kernel's, those of its older releases, and rasdaemon's. rasdaemon
# writes BITn for an uncorrected error that it has no name for.
_REFUSED_REQUESTS = _keys(
    ("UnsupReq", "Unsupported Request"),
    ("CmpltAbrt", "Completer Abort"),
    ("NonFatalErr", "Advisory Non-Fatal"),
    ("HeaderOF", "Header Log Overflow"),
    ("ACSViol", "ACS Violation", "BIT21"),
    ("BlockedTLP", "MC Blocked TLP", "BIT23"),
    ("AtomicOpBlocked", "AtomicOp Egress Blocked", "BIT24"),
    ("TLPBlockedErr", "TLP Prefix Blocked", "TLP Prefix Blocked Error", "BIT25"),
    ("DMWrReqBlocked", "BIT27"),
    ("TLPXlatBlocked", "BIT31"),
)
_FAILED_REQUESTS = _keys(
    ("TLP", "Poisoned TLP"),
    ("CmpltTO", "Completion Timeout"),
    ("UnxCmplt", "Unexpected Completion"),
    ("MalfTLP", "Malformed TLP"),
    ("PoisonTLPBlocked", "Poisoned TLP Egrees Blocked", "BIT26"),
    # The kernel cannot read the kind of an endpoint's fatal error.
    ("",),
)


def is_hardware_error(name: str, access: GuestAccess, *, corrected: bool) -> bool:
    """Tell whether only the hardware can cause this error. "" is an unknown kind."""
    key = _key(name)
    # Among the corrected errors, bit 15 is the overflow of the header log.
    if access is GuestAccess.FULL or key in _REFUSED_REQUESTS or key == "bit15":
        return False
    return access is GuestAccess.NONE or corrected or key not in _FAILED_REQUESTS


def guest_access(sysfs_root: Path) -> dict[str, int]:
    """Return the access to each device that a guest can reach now, by address."""
    found: dict[str, int] = {}
    for address, access in _reached(sysfs_root):
        found[address] = max(found.get(address, 0), access.value)
    return found


def greater_access(
    before: Mapping[str, int], now: Mapping[str, int]
) -> dict[str, GuestAccess]:
    """Return the greater access of two polls, since a guest may just have left."""
    return {
        address: GuestAccess(max(before.get(address, 0), now.get(address, 0)))
        for address in {*before, *now}
    }


def _reached(sysfs_root: Path) -> Iterator[tuple[str, GuestAccess]]:
    devices = sysfs.entries(sysfs_root / "bus/pci/devices")
    for device in filter(_is_passed_through, devices):
        ports = _above(device)
        yield device.name, GuestAccess.FULL
        yield from ((port, GuestAccess.REQUESTS) for port in ports)
        if (device / "physfn").is_symlink():
            yield (device / "physfn").resolve().name, GuestAccess.REQUESTS
            continue
        # The functions of one card share its link.
        card = device.name.rpartition(".")[0] + "."
        link = [each.name for each in devices if each.name.startswith(card)]
        yield from ((address, GuestAccess.FULL) for address in link + ports[-1:])
    for mediated in sysfs.entries(sysfs_root / "bus/mdev/devices"):
        yield from ((address, GuestAccess.REQUESTS) for address in _above(mediated))
        if (parent := mediated.resolve().parent / "physfn").is_symlink():
            yield parent.resolve().name, GuestAccess.REQUESTS


def _is_passed_through(device: Path) -> bool:
    try:
        driver = (device / "driver").readlink().name
        return bool(_GUEST_DRIVERS.search(driver)) or (device / "vfio-dev").is_dir()
    except OSError:
        return False


def _above(device: Path) -> list[str]:
    """Return the addresses on the way to the device, beginning at the root port."""
    return list(filter(_ADDRESS.fullmatch, device.resolve().parent.parts))
