"""Hardware errors, as sources report them."""

import dataclasses
import enum


class Component(enum.StrEnum):
    MEMORY = "memory"
    CPU = "cpu"
    PCIE = "pcie"
    DISK = "disk"


class Severity(enum.StrEnum):
    CORRECTED = "corrected"
    DEFERRED = "deferred"
    UNCORRECTED = "uncorrected"


@dataclasses.dataclass(frozen=True, slots=True)
class ErrorCount:
    component: Component
    severity: Severity
    count: int
    #: The DIMM's label or the device's name, where the source knows it.
    part: str = ""
