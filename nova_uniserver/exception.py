"""Errors that are shown to people."""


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
