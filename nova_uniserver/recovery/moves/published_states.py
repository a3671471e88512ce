"""Finds the hosts that the recovery service has to drain, or to finish draining.

A state is read from the host's traits, which are cheap to poll and need no cell.
"""

import collections
import dataclasses
import math
from collections.abc import Collection

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.cloud.placement import PlacementApi, short_name
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy import migrations
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.status.drains import FOLLOW_TIME

# Seconds for which a host's summary is kept, and between two searches for migrations
# that another recovery service has left unfinished.
_SUMMARY_TIME, _SEARCH_INTERVAL = 60.0, 300.0
# Seconds without a poll after which another service may have been the active one.
_GAP = 10.0
# The most of the time for which the queries for traits may keep an API worker busy.
_BUSY_SHARE = 0.2
# Seconds beyond which slow polls are not spread out, so that no drain begins later.
_LONGEST_INTERVAL = 60.0


@dataclasses.dataclass(frozen=True)
class PublishedState:
    provider: str
    host: str
    state: State
    dry_run: bool
    #: None if Nova cannot show it, as while another cell is down.
    summary: HostSummary | None
    #: False for stock Nova, and for an older release, which drains its host itself.
    drained_by_service: bool
    expires: float

    @property
    def real_since(self) -> float | None:
        """When the state began, if the summary agrees with it and shows no drill."""
        summary = self.summary
        agrees = summary and summary.status.state is self.state
        return summary.since if summary and agrees and not summary.drill_ends else None


class PublishedStates:
    def __init__(
        self, compute: ComputeApi, placement: PlacementApi, watch_interval: float
    ) -> None:
        self._shortest = max(watch_interval / 4, min(watch_interval, 0.5))
        #: How long the queries of the last polls took.
        self._durations = collections.deque([0.0], maxlen=3)
        self._compute, self._placement = compute, placement
        self._known: dict[str, PublishedState] = {}
        self._polled = self._searched = -math.inf
        #: The providers that have lost a store. It is read only while a host drains.
        self.without_storage = frozenset[str]()

    @property
    def interval(self) -> float:
        """The seconds between two polls, which grow while every poll is slow.

        A poll is usually one small query, but on Ocata it lists all hypervisors.
        """
        paced = min(min(self._durations) / _BUSY_SHARE, _LONGEST_INTERVAL)
        return max(self._shortest, paced)

    def read(
        self, unfinished: Collection[str], now: float, requested: Collection[str] = ()
    ) -> dict[str, PublishedState]:
        """Return by name the hosts that are not Reliable, and these providers'.

        An operator has requested moves off the last ones. That holds for any host, but
        its state counts only if it leaves its drain to us and is in no dry run.
        """
        if not 0 <= now - self._polled < 0.9 * self.interval:
            self._poll([*unfinished, *requested], now)
        found = {}
        for each in self._known.values():
            passive = each.dry_run or not each.drained_by_service
            if passive and each.provider in requested:
                found[each.host] = dataclasses.replace(
                    each, state=State.RELIABLE, dry_run=False
                )
            elif each.drained_by_service:
                found[each.host] = each
        return found

    def not_reliable(self) -> frozenset[str]:
        """Return the providers to which no drain goes."""
        known = self._known.values()
        unfit = (s.provider for s in known if s.state is not State.RELIABLE)
        return self.without_storage.union(unfit)

    def still_holds(self, published: PublishedState) -> bool:
        """Return whether the host publishes the same state now, and not as a drill."""
        now = dataclasses.replace(
            published, summary=self._summary(published.provider)[1]
        )
        self._known[now.provider] = now
        return now.real_since is not None and now.real_since == published.real_since

    def _poll(self, unfinished: Collection[str], now: float) -> None:
        states = dict.fromkeys(unfinished, State.RELIABLE)
        search = now - self._polled > _GAP + self.interval
        if search := search or abs(now - self._searched) >= _SEARCH_INTERVAL:
            states |= dict.fromkeys(self._recent_sources(now), State.RELIABLE)
        began = clock.monotonic()
        # Placement refuses a query for a trait that no host has created yet.
        traits = self._placement.traits(marks.PREFIX, in_use=True)

        def having(trait: str) -> Collection[str]:
            return self._placement.providers(trait) if trait in traits else ()

        for state in (State.UNRELIABLE, State.UNAVAILABLE):
            states |= dict.fromkeys(having(marks.STATE_TRAITS[state]), state)
        dry = having(marks.DRY_RUN) if states else ()
        self.without_storage = frozenset(having(marks.STORAGE_LOST) if states else ())
        self._durations.append(clock.monotonic() - began)
        found = (self._host(p, state, p in dry, now) for p, state in states.items())
        self._known = {each.provider: each for each in found if each}
        self._polled, self._searched = now, now if search else self._searched

    def _recent_sources(self, now: float) -> set[str]:
        """Return the providers of the hosts that we have lately drained."""
        user = self._compute.user()
        # Ocata records only the host of a live migration, whose node has its name.
        nodes = {
            short_name(each.source_node or each.source or "")
            for each in self._compute.departures()
            if each.user == user
            and each.kind != migrations.EVACUATION
            and (
                each.status not in migrations.ENDED or now - each.updated < FOLLOW_TIME
            )
        }
        providers = self._placement.providers() if nodes else {}
        return {p for p, name in providers.items() if short_name(name) in nodes}

    def _host(
        self, provider: str, state: State, dry_run: bool, now: float
    ) -> PublishedState | None:
        last = self._known.get(provider)
        same = last and (last.state, last.dry_run) == (state, dry_run)
        if last and same and now < last.expires:
            return last
        host: str | None
        keep = _SUMMARY_TIME
        try:
            host, summary = self._summary(provider)
            drained = bool(summary and summary.drained_by_service)
            # An old host may be upgraded, and a summary is written after the traits.
            if not (summary and drained and summary.status.state is state):
                keep = min(5 * self.interval, keep)
        except (Refused, Unreachable):
            host = last.host if last else self._compute.host_of(provider)
            summary, drained = None, last.drained_by_service if last else True
        if host is None:
            return None
        return PublishedState(
            provider, host, state, dry_run, summary, drained, now + keep
        )

    def _summary(self, provider: str) -> tuple[str, HostSummary | None]:
        view = self._compute.call("GET", f"/os-hypervisors/{provider}")["hypervisor"]
        return view["service"]["host"], host_summary.read(view["cpu_info"])
