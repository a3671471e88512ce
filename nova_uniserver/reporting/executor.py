"""The one way in which a service changes anything, and reports that it has."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from nova_uniserver.exception import Deposed, Refused, Unreachable
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# How many reports are remembered for one subject, so that each is made once.
_MEMORY = 100_000


@dataclasses.dataclass
class Executor:
    #: The subject of each sentence, such as "The recovery service".
    who: str
    dry_run: bool
    #: Raises Deposed unless this process may write. It is called before each write.
    verify: Callable[[], None] = lambda: None
    #: The host of an event that names none.
    host: str | None = None
    _reported: dict[str | None, set[str]] = dataclasses.field(default_factory=dict)

    def run(
        self,
        action: Callable[[], object],
        kind: Kind,
        verb: str,
        rest: str,
        server: str | None = None,
        host: str | None = None,
        topic: str | None = None,
        *,
        reason: str,
        **facts: str,
    ) -> bool:
        """Carry out an action, report it, and return True.

        A dry run only reports what it would do, once, and returns False.
        """
        if self.write(action):
            self.report(kind, f"{verb}s {rest}", server, host, reason=reason, **facts)
            return True
        predicate = f"would {verb} {rest}"
        self.report_once(Kind.DRY_RUN, predicate, server, host, topic, reason=reason)
        return False

    def write(self, action: Callable[[], object]) -> bool:
        """Carry out an action without a report. Return False in a dry run."""
        if not self.dry_run:
            self.verify()
            action()
        return not self.dry_run

    def report(
        self,
        kind: Kind,
        predicate: str,
        server: str | None = None,
        host: str | None = None,
        *,
        reason: str,
        **facts: str,
    ) -> None:
        """Emit an event whose sentence is the service's name and the predicate."""
        sentence, host = f"{self.who} {predicate}", host or self.host
        events.emit(kind, sentence, reason=reason, server=server, host=host, **facts)

    def report_once(
        self,
        kind: Kind,
        predicate: str,
        server: str | None = None,
        host: str | None = None,
        topic: str | None = None,
        *,
        reason: str,
        **facts: str,
    ) -> None:
        """Emit an event, unless it was emitted since its subject's last clear_alerts.

        The subject is the topic, or else the host, or else the server.
        """
        if self.is_new(topic or host or server, predicate):
            self.report(kind, predicate, server, host, reason=reason, **facts)

    def is_new(self, subject: str | None, finding: str = "") -> bool:
        """Remember a finding about a subject, and return whether it is new."""
        reported = self._reported.setdefault(subject, set())
        if len(reported) > _MEMORY:
            reported.clear()
        new = finding not in reported
        reported.add(finding)
        return new

    def clear_alerts(self, subject: str) -> None:
        """Let the alerts about this topic, host or server fire again."""
        self._reported.pop(subject, None)

    @contextlib.contextmanager
    def isolating(self, host: str) -> Iterator[None]:
        """Report a fault in the work on one host, and go on with the others."""
        try:
            yield
        except Deposed:
            raise
        except Exception as error:
            predicate = f"cannot handle host {host}: {error}"
            if self.is_new(host, predicate):
                if not isinstance(error, Refused | Unreachable):
                    events.LOG.exception("Traceback of the fault below:")
                self.report(Kind.FAULT, predicate, host=host, reason="host_error")
