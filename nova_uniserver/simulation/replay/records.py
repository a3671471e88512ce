"""What the reader of each format returns, and the log that is made of it."""

from collections.abc import Callable
from typing import NamedTuple

from nova_uniserver.policy.errors import ErrorCount

MAX_YEARS = 40

#: All errors of one host at one time.
Entry = tuple[float, tuple[ErrorCount, ...]]
Log = dict[str, list[Entry]]
#: Tells the operator what was assumed or left out.
Say = Callable[[str], None]


class Record(NamedTuple):
    #: Empty if the file does not name its host.
    host: str
    time: float
    #: None only shows that the host was watched at that time.
    error: ErrorCount | None = None
    #: Which of a file's accounts this is from, if the file can show an error twice.
    account: str = ""
