"""Holds the scheduler to its budgets: evictions per hour, and requests at once."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Mapping

from nova_uniserver.policy.budget import Account, Budget, Cause
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler import ledger
from nova_uniserver.scheduler.newcomer import Declined


class Cap:
    """The fleet-wide limit on evictions per hour."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._reached = budget, set[Account]()

    def allows(self, account: Account, used: Mapping[Account, int]) -> bool:
        """Return whether the account has kept within its part of the budget."""
        return _fits(self._budget, account, used, 0)

    def check(self, account: Account, used: Mapping[Account, int], wanted: int) -> None:
        """Raise Declined unless the account may evict this many more servers."""
        if _fits(self._budget, account, used, wanted):
            self._reached.discard(account)
            return
        who = f"project {account.project}" if account.project else f"{account.cause}s"
        rescue = account.cause.rescue
        total = sum(n for each, n in used.items() if each.cause.rescue == rescue)
        why = (
            f"{wanted} more would exceed the share that {who} may use of "
            f"max_evictions_per_hour ({self._budget.size}); in the last hour "
            f"{'rescues' if rescue else 'boots'} have evicted {total}, of which "
            f"{used.get(account, 0)} for {who}"
        )
        if account not in self._reached:
            self._reached.add(account)
            sentence = f"The scheduler stops evicting for {who}, because {why}"
            events.emit(Kind.EVICTION_CAP, sentence)
        raise Declined(why)


class Seats:
    """The limit on the requests that occupy one worker's threads for long."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self._taken = collections.Counter[Account]()

    @contextlib.contextmanager
    def taken(self, account: Account) -> Iterator[bool]:
        """Yield whether the account has got a seat, which it keeps meanwhile."""
        with self._lock:
            seat = {account: int(_fits(self._budget, account, self._taken, 1))}
            self._taken += collections.Counter(seat)
        try:
            yield bool(seat[account])
        finally:
            with self._lock:
                self._taken -= collections.Counter(seat)


def _fits(
    budget: Budget, account: Account, used: Mapping[Account, int], wanted: int
) -> bool:
    return wanted <= budget.left(account, used) or (
        account.cause is Cause.REQUEST
        and wanted <= budget.unshared().left(account, used)
        and ledger.only_project(account.project)
    )
