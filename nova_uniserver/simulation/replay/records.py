"""What the reader of each format returns, and the log that is made of it."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from nova_uniserver.policy.errors import ErrorCount

MAX_YEARS = 40
#: 2001. A clock that has lost its time starts again in 1970 or in 2000.
CLOCK_IS_SET = 978_307_200

#: All errors of one host at one time.
Entry = tuple[float, tuple[ErrorCount, ...]]
Log = dict[str, list[Entry]]
#: Tells the operator what was assumed or left out.
Say = Callable[[str], None]


class Witness(enum.Enum):
    """What has reported an error. Those that know more about its place come first."""

    RASDAEMON = enum.auto()
    EDAC = enum.auto()
    CSV = enum.auto()
    FIRMWARE = enum.auto()
    MCELOG = enum.auto()
    MACHINE_CHECK = enum.auto()
    AMD_DECODER = enum.auto()
    EDAC_DRIVER = enum.auto()
    REDFISH = enum.auto()
    SEL = enum.auto()


class Account(NamedTuple):
    """A series of reports that shows no error twice. A file can hold several."""

    witness: Witness = Witness.CSV
    clock: str = ""
    #: The zone of its times has been assumed.
    zoneless: bool = False


class Record(NamedTuple):
    #: Empty if the file does not name its host.
    host: str
    time: float
    #: None only shows that the host was watched at that time.
    error: ErrorCount | None = None
    account: Account = Account()
