"""The lab's guest: a boot sector that prints a counter to its serial port."""

import re

_CODE = (
    "31db"  # xor bx, bx
    "fb"  # next: sti
    "b90400"  # mov cx, 4
    "f4"  # tick: hlt, until the timer's next interrupt
    "e2fd"  # loop tick
    "43"  # inc bx
    "baf803"  # mov dx, COM1
    "b90400"  # mov cx, 4
    "c1c304"  # digit: rol bx, 4
    "88d8240f"  # al = the low four bits
    "3c0a1c692f"  # cmp, sbb and das make a hexadecimal digit of them
    "ee"  # out dx, al
    "e2f1"  # loop digit
    "b00aee"  # a newline
    "ebde"  # jmp next
)
# Glance refuses a boot sector without a partition. This one starts at sector 1.
_PARTITION = "80000200 83000200 01000000 01000000"


def image() -> bytes:
    sector = bytes.fromhex(_CODE).ljust(446, b"\0") + bytes.fromhex(_PARTITION)
    return (sector.ljust(510, b"\0") + b"\x55\xaa").ljust(2**20, b"\0")


def counts(console: str) -> list[int]:
    return [int(line, 16) for line in re.findall(r"(?m)^([0-9A-F]{4})\r?\n", console)]
