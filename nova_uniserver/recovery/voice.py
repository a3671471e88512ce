"""Does a thing and reports it, or in a dry run only reports it."""

import dataclasses
from collections.abc import Callable

from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

WHO = "The recovery service"
# Sentences that are remembered, so that each is said once.
_MEMORY = 100_000


@dataclasses.dataclass
class Voice:
    dry_run: bool
    _said: set[str] = dataclasses.field(default_factory=set)

    def do(
        self, action: Callable[[], None], kind: Kind, verb: str, rest: str, server: str
    ) -> None:
        if self.dry_run:
            self.once(Kind.DRY_RUN, f"would {verb} {rest}", server)
        else:
            action()
            events.emit(kind, f"{WHO} {verb}s {rest}", server=server)

    def once(self, kind: Kind, predicate: str, server: str) -> None:
        if len(self._said) > _MEMORY:
            self._said.clear()
        if predicate not in self._said:
            self._said.add(predicate)
            events.emit(kind, f"{WHO} {predicate}", server=server)
