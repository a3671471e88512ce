"""The records that the guest appends to each of its disks, and prints once synced.

A record holds its number and the id of the boot that wrote it. A guest that boots goes
on after the last record on the disk. So a printed record is missing from the disk if a
write was lost, if the disk was replaced, or if two copies of the guest wrote at once.

Each server has its own area of a disk, which the start of its id selects. Two servers
can therefore share a volume, and one can boot from another's snapshot.
"""

import re
from typing import NamedTuple

#: The bytes of one record, the records in one area, and the offset of the first area.
RECORD, RECORDS, FIRST_AREA = 16, 8192, 64 * 2**20
AREA = RECORD * RECORDS


class Record(NamedTuple):
    #: The guest's name for the disk, such as vda.
    disk: str
    number: int
    boot: str


def area_offset(server: str) -> int:
    return FIRST_AREA + int(server[:3], 16) * AREA


def printed(console: str) -> set[Record]:
    """Return the records that the guest has acknowledged on its console."""
    found = re.findall(r"(?m)^record (vd[a-z]) (\d+) ([0-9a-f]{8})\r?$", console)
    return {Record(disk, int(number), boot) for disk, number, boot in found}


def stored(disk: str, area: bytes) -> set[Record]:
    """Return the records in a server's area of a disk."""
    found = re.findall(r"(\d{6}) ([0-9a-f]{8})\n", area.decode("latin-1"))
    return {Record(disk, int(number), boot) for number, boot in found}
