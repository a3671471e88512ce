"""Limits evictions: the hourly cap, and the requests that make room at once.

Rescues, which are evacuations and drains, have one budget. All other requests have
another of the same size. An account may use only a share of what the others have left.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling.placement import Purpose

#: The share of drains. Their servers still run, while those of a dead host are down.
DRAIN_SHARE = 0.5


class EvictionCause(enum.StrEnum):
    """What servers are evicted for."""

    EVACUATION = "evacuation"
    DRAIN = "drain"
    #: Our restore of an earlier victim.
    RESTORE = "restore"
    #: A boot, a resize, an unshelve or a migration that a user has requested.
    REQUEST = "request"

    @property
    def rescue(self) -> bool:
        return self in (EvictionCause.EVACUATION, EvictionCause.DRAIN)


@dataclasses.dataclass(frozen=True, slots=True)
class Account:
    """Who is charged for an eviction."""

    cause: EvictionCause
    #: The newcomer's, for a request. Empty if it is another or unknown.
    project: str = ""

    def __str__(self) -> str:
        return f"project {self.project}" if self.project else f"{self.cause}s"


@dataclasses.dataclass(frozen=True)
class Budget:
    #: For rescues, and as much again for all else.
    size: int
    project_share: float

    def left(self, account: Account, used: Mapping[Account, int]) -> int:
        """Return how much more the account may use. Below 0 it has used too much."""
        own, total = used.get(account, 0), _total(account, used)
        shares = {EvictionCause.EVACUATION: 1.0, EvictionCause.DRAIN: DRAIN_SHARE}
        # As a float, 0.07 of 100 would be rounded up to 8.
        share = Fraction(str(shares.get(account.cause, self.project_share)))
        return math.ceil(share * (self.size - (total - own))) - own

    def allows(
        self,
        account: Account,
        used: Mapping[Account, int],
        wanted: int,
        only_project: Callable[[str], bool],
    ) -> bool:
        """Return whether the account may use this much more.

        The only project that has servers need not share. That is slow to find out.
        """
        return wanted <= self.left(account, used) or (
            wanted <= self.unshared().left(account, used)
            and account.cause is EvictionCause.REQUEST
            and only_project(account.project)
        )

    def refusal(
        self, account: Account, used: Mapping[Account, int], wanted: int
    ) -> Reason:
        """Return the reason for a request that the hourly cap does not allow."""
        return Reason(
            "eviction_cap",
            f"{wanted} more would exceed the share that {account} may use of "
            f"max_evictions_per_hour ({self.size}); in the last hour "
            f"{'rescues' if account.cause.rescue else 'boots'} have evicted "
            f"{_total(account, used)}, of which {used.get(account, 0)} for {account}",
        )

    def unshared(self) -> "Budget":
        """Return the budget of a cloud in which only one project has servers."""
        return dataclasses.replace(self, project_share=1.0)


def account(purpose: Purpose, project: str) -> Account:
    """Return the account of any request but our own restore."""
    if purpose in (Purpose.EVACUATION, Purpose.DRAIN):
        return Account(EvictionCause(purpose))
    return Account(EvictionCause.REQUEST, project)


def _total(account: Account, used: Mapping[Account, int]) -> int:
    """Return what all accounts have used of this account's budget."""
    rescue = account.cause.rescue
    return sum(n for each, n in used.items() if each.cause.rescue == rescue)
