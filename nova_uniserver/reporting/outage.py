"""Reports a failure that repeats once, and reports its end."""

from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.scheduling.placement import Census
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


class Outage:
    """Reports that a job fails, once for each type of error, and that it works again.

    The job completes "<who> cannot ...". The reason code names the job, as in
    Outage("The scheduler", "make room", reason="preemption"). Both events carry that
    code, so a consumer can pair them: the failure has the given kind, and its end
    has the kind RECOVERED.
    """

    def __init__(
        self,
        who: str,
        job: str,
        *,
        reason: str,
        host: str | None = None,
        kind: Kind = Kind.FAULT,
    ) -> None:
        self._who, self._job, self._host, self._kind = who, job, host, kind
        self._reason = reason
        self._failure: type[Exception] | None = None

    @property
    def ongoing(self) -> bool:
        return self._failure is not None

    def failed(self, error: Exception) -> None:
        if type(error) is self._failure:
            return
        self._failure = type(error)
        cause = str(error)
        if not isinstance(error, Unreachable | OSError):
            cause = f"{type(error).__name__}: {error}"
            events.LOG.error("Traceback of the fault below:", exc_info=error)
        sentence = f"{self._who} cannot {self._job} and keeps trying: {cause}"
        events.emit(self._kind, sentence, reason=self._reason, host=self._host)

    def worked(self) -> None:
        if self._failure:
            self._failure = None
            sentence = f"{self._who} can {self._job} again"
            events.emit(Kind.RECOVERED, sentence, reason=self._reason, host=self._host)


class FleetReporter(Outage):
    def __init__(self, who: str) -> None:
        super().__init__(who, "count the hosts in each state", reason="host_count")
        self._in_trouble = False

    def counted(self, census: Census, in_trouble: bool) -> None:
        """Record a successful count, and report it if its verdict has changed."""
        self.worked()
        why = f"{census.not_reliable} of {census.hosts} hosts are not Reliable"
        if in_trouble and not self._in_trouble:
            events.emit(
                Kind.FLEET_TROUBLE,
                f"Boots may use Unreliable hosts and drains give up no server, "
                f"because {why}",
                reason="unreliable_share",
            )
        elif self._in_trouble and not in_trouble:
            sentence = f"The usual rules hold again, as only {why}"
            events.emit(Kind.RECOVERED, sentence, reason="unreliable_share")
        self._in_trouble = in_trouble
