"""Holds the scheduler to its budgets: evictions per hour, and requests at once."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Mapping

from nova_uniserver.policy.scheduling.budget import Account, Budget, EvictionCause
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.scheduler.preemption import history
from nova_uniserver.scheduler.preemption.newcomer import Declined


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
        # The cells are asked outside the lock, for which rescues wait too.
        seated = self._take(self._budget, account) or (
            _alone(account) and self._take(self._budget.unshared(), account)
        )
        try:
            yield seated
        finally:
            with self._lock:
                self._taken -= collections.Counter({account: int(seated)})

    def places(self, account: Account) -> int:
        """Return how many seats the account has or could get now."""
        with self._lock:
            left = self._budget.left(account, self._taken)
            return self._taken[account] + max(left, 0)

    def _take(self, budget: Budget, account: Account) -> bool:
        with self._lock:
            if free := budget.left(account, self._taken) > 0:
                self._taken[account] += 1
            return free


def _fits(
    budget: Budget, account: Account, used: Mapping[Account, int], wanted: int
) -> bool:
    return wanted <= budget.left(account, used) or (
        wanted <= budget.unshared().left(account, used) and _alone(account)
    )


def _alone(account: Account) -> bool:
    return account.cause is EvictionCause.REQUEST and history.only_project(
        account.project
    )
