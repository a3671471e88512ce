"""Makes room for a request that Nova has refused: observe, decide, act.

The decision is in policy/scheduling/eviction_decision.py.
"""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oslo_config import cfg

from nova_uniserver import clock
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.compat import cells, libraries, scheduler
from nova_uniserver.compat.turns import Turns
from nova_uniserver.exception import Conflict
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.scheduling import eviction_decision, preemption
from nova_uniserver.policy.scheduling.eviction_decision import Evict, Situation, Wait
from nova_uniserver.policy.scheduling.eviction_plan import NoPlan
from nova_uniserver.policy.scheduling.placement import Purpose
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler import request
from nova_uniserver.scheduler.dependencies import WHO, Dependencies
from nova_uniserver.scheduler.preemption import history, limits, notice, observation
from nova_uniserver.scheduler.preemption.eviction import Eviction, EvictionFailed
from nova_uniserver.scheduler.preemption.limits import Declined
from nova_uniserver.scheduler.preemption.observation import HostReader, RoomRequest
from nova_uniserver.scheduler.refusal import REFUSALS
from nova_uniserver.scheduler.switch_back import SwitchBack

# Seconds between two polls, and for which others wait while one request plans.
_PAUSE, _PLANNING_TURN = 0.5, 60.0


class _Preemption(NamedTuple):
    wanted: RoomRequest
    #: As it was when the request came.
    situation: Situation
    #: It changes once Nova no longer waits for the answer.
    request_state: object
    #: The plans for which servers have been sent away.
    begun: list[Eviction]


class Preemptor:
    def __init__(self, deps: Dependencies, fleet: Fleet) -> None:
        self.deps, self._fleet, self._executor = deps, fleet, deps.executor
        self._limiter = limits.RequestLimiter(deps.settings.at_once)
        self._history = history.EvictionHistory()
        self._quota = limits.QuotaQueue(deps, libraries.rpc_timeout(cfg.CONF))
        # Placement decides races. This only spares one worker's requests from them.
        self._planning = Turns(_PLANNING_TURN)
        self._outage = Outage(WHO, "make room", reason="preemption")
        self.switch_back = SwitchBack(deps)

    def place(
        self,
        select: Callable[[], Any],
        context: Any,
        spec: Any,
        servers: Sequence[str],
        followers: observation.Followers | None = None,
    ) -> Any:
        """Return what select returns, or else make room and return the selections.

        Whatever goes wrong in making room, the caller gets Nova's own refusal.
        """
        deps, started = self.deps, clock.now()
        timeout = libraries.rpc_timeout(cfg.CONF)
        plan_time, whole = preemption.time_limits(timeout, deps.settings)
        self._quota.await_turn(spec, started + whole)
        try:
            return select()
        except REFUSALS as error:
            refusal = error
        try:
            if wanted := self._read_request(context, spec, servers, followers):
                times = started, started + whole, plan_time
                situation = Situation(wanted.newcomer, deps.rule, deps.settings, *times)
                job = _Preemption(wanted, situation, request.state(spec, servers), [])
                selections = self._make_room(job, select)
                self._outage.worked()
                return selections
        except Declined as error:
            server, reason = servers[0], error.reason
            predicate = f"makes no room for server {server}, because {reason}"
            self._executor.report(Kind.NO_ROOM, predicate, server, reason=reason.code)
        except (scheduler.IMPOSSIBLE, *REFUSALS):
            pass
        except Exception as error:
            self._outage.failed(error)
        raise refusal

    def _read_request(
        self,
        context: Any,
        spec: Any,
        servers: Sequence[str],
        followers: observation.Followers | None,
    ) -> RoomRequest | None:
        """Return None, after as few queries as possible, if it may never evict."""
        deps, settings, cell = self.deps, self.deps.settings, cells.of(spec)
        rank = followers.rank if followers else request.rank(spec, deps.priorities)
        reclaims = bool(cell) and preemption.may_reclaim(rank, settings)
        preempts_on = [p for p in Purpose if preemption.may_preempt(rank, p, settings)]
        if not (reclaims or preempts_on) or request.is_rebuild(spec):
            return None
        purpose, later = request.purpose(spec, deps.identity), None
        if purpose is Purpose.BOOT and context.user_id == deps.compute.user():
            # It is our restore of an earlier victim.
            if not (reclaims and (later := history.later_arrivals(cell, servers[0]))):
                return None
        elif purpose not in preempts_on:
            return None
        unused = history.unused_room(cell, spec.instance_uuid) if cell else []
        wanted = RoomRequest(deps, context, spec, servers, purpose, followers)
        wanted.newcomer = wanted.newcomer._replace(
            later_arrivals=later, unused_room=unused
        )
        return wanted

    def _make_room(self, job: _Preemption, select: Callable[[], Any]) -> Any:
        if reason := eviction_decision.why_not(job.situation):
            raise Declined(reason)
        with self._limiter.admit(job.wanted.newcomer.account) as admitted:
            if not admitted:
                text = "its share of this worker's max_concurrent is in use"
                raise Declined(Reason("max_concurrent", text))
            try:
                return self._try_plans(job, select)
            except Exception:
                if job.begun and not any(each.newcomer_marked for each in job.begun):
                    job.begun[-1].mark_newcomer()
                raise

    def _try_plans(self, job: _Preemption, select: Callable[[], Any]) -> Any:
        failures = conflicts = 0
        while True:
            try:
                if selections := self._try_one_plan(job):
                    return [[each] for each in selections]
            except (EvictionFailed, Conflict) as error:
                failures += isinstance(error, EvictionFailed)
                conflicts += isinstance(error, Conflict)
                if reason := preemption.give_up(failures, conflicts, str(error)):
                    raise Declined(reason) from None
                if isinstance(error, Conflict):
                    time.sleep(random.uniform(0, _PAUSE))
            self._check_awaited(job)
            with contextlib.suppress(*REFUSALS):
                return select()

    def _try_one_plan(self, job: _Preemption) -> list[Any] | None:
        """Return the selections, or None after a wait for another eviction."""
        self._quota.check(job.wanted.spec)
        eviction = None
        try:
            with self._planning.take():
                situation = self._observe(job)
                hosts = HostReader(self.deps, job.wanted)
                decision = eviction_decision.decide(situation, hosts)
                if isinstance(decision, Evict):
                    eviction = Eviction(hosts, decision, situation)
                    self._hold(eviction)
            if eviction:
                return self._evict(job, situation, eviction)
        except Exception:
            if eviction:
                eviction.undo()
            raise
        if isinstance(decision, NoPlan):
            if self.switch_back.for_eviction(job.wanted, situation):
                return None
            self._report_cap(job, decision.reason)
            raise Declined(decision.reason)
        assert isinstance(decision, Wait)
        while clock.now() < min(decision.until, situation.deadline) and all(
            map(self.deps.placement.claim, decision.consumers)
        ):
            for host in decision.hurried:
                cut_short = functools.partial(
                    notice.cut_short, self.deps, hosts.states[host]
                )
                self._executor.write(cut_short)
            time.sleep(_PAUSE)
        return None

    def _observe(self, job: _Preemption) -> Situation:
        newcomer = job.wanted.newcomer
        drain = newcomer.purpose is Purpose.DRAIN
        situation = job.situation._replace(
            unsafe_holds=self.deps.nova.unsafe_holds(),
            fleet_in_trouble=drain and self._fleet.in_trouble(fresh=True),
            past=self._history.read(newcomer.project),
        )
        return self._with_pauses(situation)

    def _with_pauses(self, situation: Situation) -> Situation:
        """Return the situation with the pauses and the time as they are now."""
        found = MarkStore(self.deps.compute).read()
        paused = set(filter(found.paused, found.pauses))
        return situation._replace(
            now=clock.now(), fleet_paused=found.paused(), paused_hosts=paused
        )

    def _hold(self, eviction: Eviction) -> None:
        """Hold the plan's room. A dry run names the victims instead, and ends there."""
        if not eviction.chosen.victims:
            raise Conflict("room has appeared, but Nova did not get it")
        self._executor.clear_alerts(str(eviction.newcomer.account))
        if not self._executor.write(eviction.take_hold):
            eviction.report_dry_run()
            raise Declined(Reason("dry_run", "this is a dry run"))

    def _evict(
        self, job: _Preemption, situation: Situation, eviction: Eviction
    ) -> list[Any]:
        """Check all again under the hold, then evict and hand the room over."""
        chosen, newcomer = eviction.chosen, job.wanted.newcomer
        hosts = HostReader(self.deps, job.wanted, [p.host for p in chosen.plan.parts])
        situation, hold = self._with_pauses(situation), eviction.hold.consumers
        verdict = eviction_decision.confirm(situation, hosts, chosen, hold)
        if isinstance(verdict, NoPlan):
            raise Declined(verdict.reason)
        if not verdict:
            raise Conflict("its plan is no longer the best")
        self._check_awaited(job)
        # Of two workers that record at once, at least the later counts the other's.
        eviction.record()
        cap, used = situation.settings.per_hour, self._history.used(newcomer.project)
        if not cap.allows(newcomer.account, used, 0, hosts.only_project):
            raise Conflict("other evictions may have reached the cap")
        self._quota.check(job.wanted.spec)
        job.begun.append(eviction)
        eviction.evict(
            lambda: self._check_awaited(job), lambda: self._check_wanted(job, eviction)
        )
        self._check_awaited(job)
        return eviction.hand_over()

    def _check_wanted(self, job: _Preemption, eviction: Eviction) -> None:
        """Raise if a victim whose wait is over is not to go after all."""
        situation = self._with_pauses(job.situation)
        if reason := eviction_decision.paused(situation, eviction.chosen):
            raise Declined(reason)
        self._quota.check(job.wanted.spec)

    def _check_awaited(self, job: _Preemption) -> None:
        if request.state(job.wanted.spec, job.wanted.servers) != job.request_state:
            raise Declined(Reason("not_awaited", "Nova no longer waits for an answer"))

    def _report_cap(self, job: _Preemption, reason: Reason) -> None:
        """Alert once when an account reaches the cap, until it may evict again."""
        account = str(job.wanted.newcomer.account)
        if reason.code == "eviction_cap" and self._executor.is_new(account):
            predicate = f"stops evicting for {account}, because {reason}"
            self._executor.report(Kind.EVICTION_CAP, predicate, reason=reason.code)
