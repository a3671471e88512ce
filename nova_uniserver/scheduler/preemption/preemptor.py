"""Makes room for a high-priority request that Nova has refused."""

import dataclasses
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.compat import cells, libraries, scheduler
from nova_uniserver.exception import Conflict
from nova_uniserver.policy.scheduling import preemption
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler import request
from nova_uniserver.scheduler.identity import Identity
from nova_uniserver.scheduler.preemption import history
from nova_uniserver.scheduler.preemption.candidates import Candidates
from nova_uniserver.scheduler.preemption.cap import Cap, Seats
from nova_uniserver.scheduler.preemption.eviction import Eviction, EvictionFailed
from nova_uniserver.scheduler.preemption.newcomer import Company, Declined, Newcomer
from nova_uniserver.scheduler.preemption.quota import QuotaQueue
from nova_uniserver.scheduler.preemption.search import (
    Choice,
    EvictionsSoFar,
    Search,
    Wait,
)
from nova_uniserver.scheduler.preemption.tools import Tools
from nova_uniserver.scheduler.refusal import REFUSALS

# How often a request may lose a race against others.
_CONFLICTS = 20
_PAUSE = 0.5


@dataclasses.dataclass
class _Preemption:
    candidates: Candidates
    ticket: object
    #: The hosts on which room was made for it in vain.
    avoided: set[str]
    #: Seconds for one plan, and the time at which all must be over.
    patience: float
    deadline: float
    #: The plans for which servers have been sent away.
    begun: list[Eviction] = dataclasses.field(default_factory=list)


class Preemptor:
    def __init__(self, nova: Any, fleet: Fleet, identity: Identity) -> None:
        self._identity = identity
        self.tools, self._fleet = Tools.read(nova, conf.checked(cfg.CONF)), fleet
        settings, timeout = self.tools.settings, libraries.rpc_timeout(cfg.CONF)
        self._cap, self._seats = Cap(settings.per_hour), Seats(settings.at_once)
        self._history = history.EvictionHistory()
        self._quota = QuotaQueue(self.tools, timeout)
        # Placement settles races. This only spares one worker's requests from them.
        self._planning = threading.Lock()
        self._outage = Outage("The scheduler", "make room")

    def place(
        self,
        plainly: Callable[[], Any],
        context: Any,
        spec: Any,
        servers: Sequence[str],
        company: Company | None = None,
    ) -> Any:
        """Whatever goes wrong in making room, the caller gets Nova's own refusal."""
        started = time.time()
        self._quota.await_turn(spec, started + self._patience()[1])
        try:
            return plainly()
        except REFUSALS as error:
            refusal = error
        try:
            job = self._job(context, spec, servers, company, started)
            if job:
                selections = self._make_room(job, plainly)
                self._outage.worked()
                return selections
        except Declined as reason:
            events.emit(
                Kind.NO_ROOM,
                f"The scheduler makes no room for server {servers[0]}, "
                f"because {reason}",
                server=servers[0],
            )
        except (scheduler.IMPOSSIBLE, *REFUSALS):
            pass
        except Exception as error:
            self._outage.failed(error)
        raise refusal

    def _job(
        self,
        context: Any,
        spec: Any,
        servers: Sequence[str],
        company: Company | None,
        started: float,
    ) -> _Preemption | None:
        tools, settings = self.tools, self.tools.settings
        rank = company.rank if company else request.rank(spec, tools.priorities)
        cell = cells.of(spec)
        reclaims = bool(cell) and preemption.may_reclaim(rank, settings)
        if not (reclaims or (rank.high and settings.preempt_on)):
            return None
        if request.is_rebuild(spec):
            return None
        purpose = request.purpose(spec, self._identity)
        later_arrivals = None
        if purpose is Purpose.BOOT and context.user_id == tools.compute.user():
            if not (
                reclaims
                and (later_arrivals := history.later_arrivals(cell, servers[0]))
            ):
                return None
        elif not preemption.may_preempt(rank, purpose, settings):
            return None
        in_vain = history.in_vain(cell, spec.instance_uuid) if cell else []
        if started < preemption.not_before([when for when, _ in in_vain], settings):
            raise Declined("it failed to reach the room that was last made for it")
        admin = context.elevated()
        newcomer = Newcomer.read(
            admin, tools.nova, spec, servers, rank, purpose, company
        )
        newcomer = dataclasses.replace(newcomer, later_arrivals=later_arrivals)
        patience, whole = self._patience()
        return _Preemption(
            Candidates(tools, admin, newcomer),
            request.ticket(spec, servers),
            {host for _, host in in_vain},
            patience,
            started + whole,
        )

    def _patience(self) -> tuple[float, float]:
        return preemption.patience(libraries.rpc_timeout(cfg.CONF), self.tools.settings)

    def _make_room(self, job: _Preemption, plainly: Callable[[], Any]) -> Any:
        with self._seats.taken(job.candidates.newcomer.account) as seated:
            if not seated:
                raise Declined("its share of this worker's max_concurrent is in use")
            return self._try_plans(job, plainly)

    def _try_plans(self, job: _Preemption, plainly: Callable[[], Any]) -> Any:
        try:
            failures = conflicts = 0
            while True:
                try:
                    if selections := self._round(job):
                        return [[each] for each in selections]
                except EvictionFailed as error:
                    if (failures := failures + 1) == preemption.ATTEMPTS:
                        raise Declined(
                            f"{failures} plans failed; last, {error}"
                        ) from None
                except Conflict as error:
                    if (conflicts := conflicts + 1) == _CONFLICTS:
                        raise Declined(f"the cloud keeps changing: {error}") from None
                    time.sleep(random.uniform(0, _PAUSE))
                self._check_awaited(job)
                try:
                    return plainly()
                except REFUSALS:
                    continue
        except Exception:
            if job.begun and not any(each.charged for each in job.begun):
                job.begun[-1].charge_newcomer()
            raise

    def _round(self, job: _Preemption) -> list[Any] | None:
        """None after a wait for another request's eviction."""
        eviction, spec = None, job.candidates.newcomer.spec
        self._quota.check(spec)
        try:
            with self._planning:
                self._check_allowed(job)
                recent = self._history.recent(spec.project_id)
                past = EvictionsSoFar(recent.failed, job.avoided, recent.last_evicted)
                found = Search(job.candidates, past).run()
                if isinstance(found, Choice):
                    eviction = self._prepare(job, found, recent)
                    eviction.take_hold()
            if isinstance(found, Wait):
                self._await(found, job.deadline)
                return None
            assert eviction is not None
            return self._carry_out(job, eviction, past)
        except Exception:
            if eviction:
                eviction.tidy_up()
            raise

    def _prepare(
        self, job: _Preemption, choice: Choice, recent: history.Recent
    ) -> Eviction:
        if not choice.plan.victims:
            raise Conflict("room has appeared, but Nova did not get it")
        account = job.candidates.newcomer.account
        self._cap.check(account, recent.used, len(choice.plan.victims))
        deadline = min(time.time() + job.patience, job.deadline)
        eviction = Eviction(job.candidates, choice, deadline)
        if self.tools.dry_run:
            eviction.rehearse()
            raise Declined("this is a dry run")
        return eviction

    def _carry_out(
        self, job: _Preemption, eviction: Eviction, past: EvictionsSoFar
    ) -> list[Any]:
        # Of two workers that plan at once, at least the later sees the other now.
        choice, newcomer = eviction.choice, job.candidates.newcomer
        held = [share.host for share in choice.plan.shares]
        search = Search(job.candidates, past, eviction.hold.consumers, held)
        again = search.run()
        better = isinstance(again, Wait) or again.plan.harm < choice.plan.harm
        if better or not search.still_allows(choice):
            raise Conflict("its plan is no longer the best")
        self._check_awaited(job)
        eviction.record()
        used = self._history.recent(newcomer.spec.project_id).used
        if not self._cap.allows(newcomer.account, used):
            raise Conflict("other evictions may have reached the cap")
        self._quota.check(newcomer.spec)
        job.begun.append(eviction)
        eviction.evict()
        self._check_awaited(job)
        return eviction.hand_over()

    def _check_allowed(self, job: _Preemption) -> None:
        if bar := self.tools.nova.bar_to_evictions():
            raise Declined(bar)
        # The last plan has a little less time, since planning takes some too.
        if time.time() + job.patience / 2 > job.deadline:
            raise Declined("the caller would not wait for another eviction")
        if job.candidates.newcomer.purpose is Purpose.DRAIN and (
            self._fleet.in_trouble(fresh=True) is not False
        ):
            raise Declined("the trouble looks fleet-wide, or cannot be counted")

    def _check_awaited(self, job: _Preemption) -> None:
        newcomer = job.candidates.newcomer
        if request.ticket(newcomer.spec, newcomer.servers) != job.ticket:
            raise Declined("Nova no longer waits for an answer")

    def _await(self, wait: Wait, deadline: float) -> None:
        while time.time() < min(wait.until, deadline) and all(
            map(self.tools.placement.claim, wait.consumers)
        ):
            time.sleep(_PAUSE)
