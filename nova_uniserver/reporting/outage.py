"""Reports a failure that repeats once, and reports its end."""

from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


class Outage:
    def __init__(
        self, who: str, job: str, *, host: str | None = None, kind: Kind = Kind.FAULT
    ) -> None:
        """The job completes "<who> cannot ..."."""
        self._who, self._job, self._host, self._kind = who, job, host, kind
        self._failure: type[Exception] | None = None

    def failed(self, error: Exception) -> None:
        if type(error) is self._failure:
            return
        self._failure = type(error)
        cause = str(error)
        if not isinstance(error, Unreachable | OSError):
            cause = f"{type(error).__name__}: {error}"
            events.LOG.error("Traceback of the fault below:", exc_info=error)
        sentence = f"{self._who} cannot {self._job} and keeps trying: {cause}"
        events.emit(self._kind, sentence, host=self._host)

    def worked(self) -> None:
        if self._failure:
            self._failure = None
            sentence = f"{self._who} can {self._job} again"
            events.emit(Kind.RECOVERED, sentence, host=self._host)
