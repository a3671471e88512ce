"""Errors that are shown to people."""

import difflib
from collections.abc import Collection

NO_SUCH_HOST = "no compute service has the host"


class BadInput(Exception):
    """An option, argument or file cannot be used.

    The message is one line that names the place and the cause. Launchers print
    it without a traceback.
    """


class Unreachable(Exception):
    """Another service does not answer, or does not accept our credentials."""


class Conflict(Exception):
    """Somebody else has changed what a step relied on. Read it again."""


class Deposed(Exception):
    """This recovery service is not the active one, and must not act."""


class Refused(Exception):
    """An API turned down this one request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{message} (HTTP {status})")
        self.status = status


def check_known(name: str, known: Collection[str], complaint: str) -> None:
    """Raise BadInput, with the closest known name, if this name is unknown."""
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise BadInput(f"{complaint} {name!r}{hint}")
