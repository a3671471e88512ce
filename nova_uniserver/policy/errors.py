"""Hardware errors, as sources report them."""

import dataclasses
import enum
from typing import Annotated, NamedTuple

Address = Annotated[int, 2**64 - 1]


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
class Place:
    """Where in its part a memory error is, as far as the source knows."""

    #: All that tells the part's banks apart, such as rank, bank group and bank.
    bank: str = ""
    row: Address | None = None
    column: Address | None = None
    #: The physical address, as the kernel knows it.
    address: Address | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class ErrorCount:
    component: Component
    severity: Severity
    count: int
    #: The DIMM's label or the device's name, where the source knows it.
    part: str = ""
    place: Place | None = None


class DatedError(NamedTuple):
    """An error from a log that keeps its history."""

    #: None if the log's clock was not set.
    time: float | None
    error: ErrorCount


@dataclasses.dataclass(frozen=True, slots=True)
class Condition:
    """A lasting state of a part, which a source reports for as long as it holds."""

    component: Component
    #: A fixed word, such as disk_failing, no_spare, read_only, hot or worn.
    code: str
    #: The same name as in the part's ErrorCount.
    part: str
    #: If true, the host is not Reliable while it lasts. Otherwise it is only an alert.
    failing: bool
    #: What the part reports, as a clause for an operator.
    detail: str
