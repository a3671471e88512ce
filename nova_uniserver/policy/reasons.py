"""Why a decision was made, for programs and for people."""

from typing import NamedTuple


class Reason(NamedTuple):
    #: Such as "host_paused". It is in notifications, so it keeps its meaning.
    code: str
    #: Completes "because ...". Its wording may change.
    text: str

    def __str__(self) -> str:
        return self.text
