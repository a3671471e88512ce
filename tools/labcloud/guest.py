"""The lab's guest: a boot sector that counts.

It counts its boots on its disk. Several times a second it prints that number,
and a counter that it keeps in memory, to its serial port. A key makes it write to
its disk, and an NMI makes it hang.
"""

import re
from typing import NamedTuple

_CODE = (
    "31c08ed88ec0"  # ds = es = 0
    "a30a00c70608006f7c"  # the vector of the NMI points to hang
    "b9020030f6bb0080"  # the disk's second sector, and a buffer at 8000h
    "b80102cd13"  # read it
    "ff07"  # inc word [bx]
    "b80103cd13"  # write it
    "8b37"  # mov si, [bx]
    "31ff"  # xor di, di
    "fb"  # next: sti
    "b90400"  # mov cx, 4
    "f4"  # tick: hlt, until the timer's next interrupt
    "e2fd"  # loop tick
    "b401cd167412"  # unless a key has been pressed, go to count
    "30e4cd16"  # take the key
    "b90200ba8000bb0080"  # the second sector and its buffer again
    "b80103cd13"  # write it
    "47"  # count: inc di
    "baf803"  # mov dx, COM1
    "89f3e80d00"  # print si
    "b020ee"  # a space
    "89fbe80500"  # print di
    "b00aee"  # a newline
    "ebcb"  # jmp next
    "b90400"  # print: mov cx, 4
    "c1c304"  # digit: rol bx, 4
    "88d8240f"  # al = the low four bits
    "3c0a1c692f"  # cmp, sbb and das make a hexadecimal digit of them
    "ee"  # out dx, al
    "e2f1"  # loop digit
    "c3"  # ret
    "f4ebfd"  # hang: hlt, for ever, since no interrupt is enabled
)
#: The commands of QEMU's monitor that make it fail. Two write to a port in its place:
#: that of the panic device, and ACPI's.
FAILURES = {"hang": "nmi", "panic": "o /b 0x505 1", "poweroff": "o /h 0x604 0x2000"}
# Glance refuses a boot sector without a partition. This one starts at sector 1.
_PARTITION = "80000200 83000200 01000000 01000000"


class Line(NamedTuple):
    boots: int
    counter: int


def image() -> bytes:
    sector = bytes.fromhex(_CODE).ljust(446, b"\0") + bytes.fromhex(_PARTITION)
    return (sector.ljust(510, b"\0") + b"\x55\xaa").ljust(2**20, b"\0")


def lines(console: str) -> list[Line]:
    found = re.findall(r"(?m)^([0-9A-F]{4}) ([0-9A-F]{4})\r?\n", console)
    return [Line(int(boots, 16), int(counter, 16)) for boots, counter in found]
