"""Decides whether a host that has lost its storage is recovered as a dead one.

Such a host still sends heartbeats, so a fence needs evidence of three things: the loss
lasts, the guests are stuck, and the store works for other hosts, the witnesses.

All times are on the recovery service's monotonic clock. A time that a host publishes
is only compared with its own last value.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from nova_uniserver.policy.health.storage import GuestVerdict, LostStore, StorageReport
from nova_uniserver.policy.reasons import Reason

#: In the place of a store's name, if more hosts have lost theirs than can be read.
ANY_STORE = "(any)"


@dataclasses.dataclass(frozen=True)
class StorageSettings:
    probe_interval: float
    recover_hosts: bool
    storage_timeout: float
    max_lost: int
    slow_disk_factor: float

    @property
    def report_lifetime(self) -> float:
        """The seconds for which a lost host's report counts, if it is not renewed."""
        return max(self.storage_timeout / 2, 6 * self.probe_interval)

    @property
    def proof_lifetime(self) -> float:
        """The same for a witness, whose proof comes with Nova's periodic report."""
        return max(self.storage_timeout, 12 * self.probe_interval)


class LostHost(NamedTuple):
    report: StorageReport
    #: Since when each loss has been seen in every poll.
    seen: Mapping[LostStore, float]
    #: Since when its guests have been stuck in every poll.
    stuck_since: float
    #: When its report was last seen to change.
    renewed: float


class Proof(NamedTuple):
    """What a witness has shown of one store.

    A new value was published after the last reading of the old one, but its probe may
    be older. Only the next value comes from a probe after that reading.
    """

    value: float
    #: When this value was first read, and last.
    first_read: float
    last_read: float
    #: When the value before it was last read.
    previous_read: float = -math.inf
    #: The witness has reached the store after this time.
    reached_after: float = -math.inf


class StorageSnapshot(NamedTuple):
    taken: float = -math.inf
    lost: Mapping[str, LostHost] = {}
    #: By witness and store.
    proofs: Mapping[str, Mapping[str, Proof]] = {}
    #: When each store was last lost by many hosts.
    failed_at: Mapping[str, float] = {}


class Verdict(NamedTuple):
    recover: bool
    reason: Reason


def follow_host(
    before: LostHost | None,
    report: StorageReport,
    progressed: float,
    now: float,
) -> LostHost:
    """Return what is known of a lost host after one more reading.

    Progressed is when Nova last showed that a root disk there completes requests.
    """
    stuck = report.guests is GuestVerdict.STUCK
    before = before or LostHost(report, {}, math.inf, -math.inf)
    known = {(loss.name, loss.since): when for loss, when in before.seen.items()}
    return LostHost(
        report,
        {loss: known.get((loss.name, loss.since), now) for loss in report.lost},
        max(min(before.stuck_since, now), progressed) if stuck else math.inf,
        before.renewed if report.examined == before.report.examined else now,
    )


def follow_proof(before: Proof | None, value: float, now: float) -> Proof:
    """Return a witness's proof after a reading that began at this time."""
    if before is None:
        return Proof(value, now, now)
    if value == before.value:
        return before._replace(last_read=now)
    return Proof(value, now, now, before.last_read, before.previous_read)


def failing_stores(snapshot: StorageSnapshot, settings: StorageSettings) -> set[str]:
    """Return the stores that many hosts have lost, or more than still reach them."""
    return {
        store
        for store, hosts in _losses(snapshot).items()
        if hosts > min(settings.max_lost, max(1, len(proofs_of(snapshot, store))))
    }


def proofs_of(snapshot: StorageSnapshot, store: str) -> list[Proof]:
    return [each[store] for each in snapshot.proofs.values() if store in each]


def decide(snapshot: StorageSnapshot, settings: StorageSettings) -> dict[str, Verdict]:
    """Return the verdict on each host whose loss has lasted for storage_timeout."""
    verdicts = {}
    for name, host in snapshot.lost.items():
        # After an outage of the store itself, hosts reconnect one by one.
        failed = (
            snapshot.failed_at.get(s, -math.inf) for s in (ANY_STORE, *_stores(host))
        )
        since = max([*host.seen.values(), *failed])
        if snapshot.taken - since >= settings.storage_timeout:
            obstacle = _obstacle(host, since, snapshot, settings)
            stores = ", ".join(_stores(host))
            text = f"its guests are stuck on {stores}, which other hosts still reach"
            reason = obstacle or Reason("storage_lost", text)
            verdicts[name] = Verdict(obstacle is None, reason)
    return verdicts


def _obstacle(
    host: LostHost, since: float, snapshot: StorageSnapshot, settings: StorageSettings
) -> Reason | None:
    now, losses = snapshot.taken, _losses(snapshot)
    if not settings.recover_hosts:
        return Reason("storage_recovery_off", "recover_hosts is false")
    if now - host.renewed > settings.report_lifetime:
        return Reason("storage_report_stale", "it has stopped examining its guests")
    if host.report.guests is GuestVerdict.WORKING:
        return Reason("guests_working", "some of its guests can still work")
    if now - host.stuck_since < settings.storage_timeout / 3:
        return Reason("guests_not_stuck", "its guests are not shown to stay stuck")
    for store in _stores(host):
        witnesses = sum(
            proof.reached_after >= since
            and now - proof.first_read <= settings.proof_lifetime
            for proof in proofs_of(snapshot, store)
        )
        if witnesses < losses[store]:
            text = f"too few other hosts are shown to reach {store}"
            return Reason("store_not_proven", text)
    return None


def _stores(host: LostHost) -> list[str]:
    return [loss.name for loss in host.report.lost]


def _losses(snapshot: StorageSnapshot) -> Mapping[str, int]:
    """Return how many hosts have lost each store.

    Each host of a rack counts. They are alive, and work on when their switch returns.
    """
    hosts = snapshot.lost.values()
    return collections.Counter(store for host in hosts for store in {*_stores(host)})
