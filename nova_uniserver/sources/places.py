"""Decodes where a memory error is, from the reports of EDAC and of the firmware.

The host retires the page of an address. So an address is kept only if it is a system
physical address that is exact to a page.
"""

import re
import struct
from collections.abc import Mapping

from nova_uniserver.policy.errors import Place

PAGE_BITS = 12
#: No processor has more bits in a physical address.
ADDRESS_BITS = 56

_FIELD = re.compile(r"\b([a-z_]+): ?(0x[0-9a-f]{1,16}|[0-9a-f]{1,16})\b")
# What skx, i10nm, sb_edac and ghes call each field. amd64 gives only the address.
_NAMES = {
    "node": ("node",),
    "card": ("card",),
    "module": ("module",),
    "rank": ("rank", "physicalrankid"),
    "group": ("bg", "bank_group", "bankgroup"),
    "bank": ("ba", "bank", "bank_addr", "bank_address"),
    "row": ("row",),
    "column": ("col", "column"),
    "page": ("page",),
    "offset": ("offset",),
    "grain": ("grain",),
}
_MEANING = {name: field for field, names in _NAMES.items() for name in names}
_BANK = ("node", "card", "module", "rank", "group", "bank")
# The kernel's cper_mem_err_compact, and the bit that makes each of its fields valid.
_CPER = struct.Struct("<Q4H2x2H26xH")
_CPER_BITS = {
    "node": 3,
    "card": 4,
    "module": 5,
    "bank": 6,
    "row": 8,
    "column": 9,
    "rank": 15,
}
_CPER_LONG_ROW, _CPER_BANK_GROUP, _CPER_BANK_ADDRESS = 1 << 18, 1 << 19, 1 << 20
# The offset of the byte that has a long row's two high bits.
_CPER_HIGH_ROW_AT = 54


def physical(address: object, vague_bits: object = 0) -> int | None:
    """Return the address if it names one page. Zero and all ones mean unknown."""
    if isinstance(vague_bits, int) and vague_bits > PAGE_BITS:
        return None
    if isinstance(address, int) and 0 < address < 1 << ADDRESS_BITS:
        return address
    return None


def from_edac(
    details: str, address: object = None, grain_bits: object = 0
) -> Place | None:
    """Return the place in an EDAC message, or in mc_event's driver_detail.

    The kernel's log has page, offset and grain in the text. rasdaemon has columns.
    """
    found = _FIELD.findall(details.lower())
    # skx once wrote its row and column in hexadecimal, without a prefix.
    bare_hex = ("row", "col") if " bg:" in details else ()
    fields: dict[str, int] = {}
    for name, text in found:
        base = 16 if text.startswith("0x") or name in bare_hex else 10
        if name in _MEANING and (base == 16 or text.isdigit()):
            fields.setdefault(_MEANING[name], int(text, base))
    if address is None and "page" in fields:
        address = (fields["page"] << PAGE_BITS) + fields.get("offset", 0)
        grain_bits = max(fields.get("grain", 1) - 1, 0).bit_length()
    return _place(fields, physical(address, grain_bits))


def from_cper(record: object, address: object) -> Place | None:
    """Return the place in the firmware's record, as extlog_event holds it."""
    fields = {}
    if isinstance(record, bytes) and len(record) >= _CPER.size:
        valid, *values = _CPER.unpack_from(record)
        every = dict(zip(_CPER_BITS, values, strict=True))
        fields = {k: every[k] for k, bit in _CPER_BITS.items() if valid >> bit & 1}
        if valid & _CPER_BANK_GROUP:
            fields["group"] = every["bank"] >> 8
        if valid & _CPER_BANK_ADDRESS:
            fields["bank"] = every["bank"] & 0xFF
        if valid & _CPER_LONG_ROW and len(record) > _CPER_HIGH_ROW_AT:
            fields["row"] = every["row"] | (record[_CPER_HIGH_ROW_AT] & 3) << 16
    return _place(fields, physical(address))


def _place(fields: Mapping[str, int], address: int | None) -> Place | None:
    row, column = fields.get("row"), fields.get("column")
    if row is None and column is None and address is None:
        return None
    bank = " ".join(f"{name} {fields[name]}" for name in _BANK if name in fields)
    return Place(bank, row, column, address)
