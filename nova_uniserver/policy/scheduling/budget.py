"""Divides evictions between rescues and boots, and between projects.

Rescues have one budget, and all other requests have another of the same size. Within a
budget, an account may use only a share of what the other accounts have left.
"""

import dataclasses
import enum
import math
from collections.abc import Mapping
from fractions import Fraction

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


@dataclasses.dataclass(frozen=True)
class Budget:
    #: For rescues, and as much again for all else.
    size: int
    project_share: float

    def left(self, account: Account, used: Mapping[Account, int]) -> int:
        """Return how much more the account may use. Below 0 it has used too much."""
        rescue, own = account.cause.rescue, used.get(account, 0)
        total = sum(n for each, n in used.items() if each.cause.rescue == rescue)
        shares = {EvictionCause.EVACUATION: 1.0, EvictionCause.DRAIN: DRAIN_SHARE}
        # As a float, 0.07 of 100 would be rounded up to 8.
        share = Fraction(str(shares.get(account.cause, self.project_share)))
        return math.ceil(share * (self.size - (total - own))) - own

    def unshared(self) -> "Budget":
        """Return the budget of a cloud in which only one project has servers."""
        return dataclasses.replace(self, project_share=1.0)


def account(purpose: Purpose, project: str) -> Account:
    """Return the account of any request but our own restore."""
    causes = {
        Purpose.EVACUATION: EvictionCause.EVACUATION,
        Purpose.DRAIN: EvictionCause.DRAIN,
    }
    if purpose in causes:
        return Account(causes[purpose])
    return Account(EvictionCause.REQUEST, project)
