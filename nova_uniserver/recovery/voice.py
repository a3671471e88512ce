"""Does a thing and reports it, or in a dry run only reports it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from nova_uniserver.exception import Refused
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

WHO = "The recovery service"
# Sentences that are remembered for one subject, so that each is said once.
_MEMORY = 100_000


@dataclasses.dataclass
class Voice:
    dry_run: bool
    #: Raises Deposed unless this service is the active one. Call it before each write.
    verify: Callable[[], None]
    _said: dict[str | None, set[str]] = dataclasses.field(default_factory=dict)

    def do(
        self,
        action: Callable[[], None],
        kind: Kind,
        verb: str,
        rest: str,
        server: str | None = None,
        host: str | None = None,
    ) -> None:
        if self.dry_run:
            self.once(Kind.DRY_RUN, f"would {verb} {rest}", server, host)
        else:
            self.verify()
            action()
            events.emit(kind, f"{WHO} {verb}s {rest}", server=server, host=host)

    def quietly(self, action: Callable[[], None]) -> None:
        if not self.dry_run:
            self.verify()
            action()

    def once(
        self,
        kind: Kind,
        predicate: str,
        server: str | None = None,
        host: str | None = None,
        topic: str | None = None,
    ) -> None:
        """Report it, unless it has been reported since its subject was forgotten.

        The subject is the topic, or else the host, or else the server.
        """
        said = self._said.setdefault(topic or host or server, set())
        if len(said) > _MEMORY:
            said.clear()
        if predicate not in said:
            said.add(predicate)
            events.emit(kind, f"{WHO} {predicate}", server=server, host=host)

    @contextlib.contextmanager
    def about(self, host: str) -> Iterator[None]:
        """A refusal that concerns one host must not hold up the others."""
        try:
            yield
        except Refused as error:
            self.once(Kind.FAULT, f"cannot look after host {host}: {error}", host=host)

    def forget(self, subject: str) -> None:
        """Let the alerts about this topic, host or server fire again."""
        self._said.pop(subject, None)
