"""Switches governed hosts back to nominal margins for a high-priority request.

Free room on such a host comes before any eviction. A host whose room has to be made
is switched back only if no host at nominal margins allows an eviction.
"""

import collections
import dataclasses
import json
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import host_commands, marks
from nova_uniserver.cloud.host_commands import Command, Verb
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.compat import abilities, libraries, scheduler
from nova_uniserver.exception import BadInput, Refused, Unreachable
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.power import governor
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.scheduling import eviction_decision
from nova_uniserver.policy.scheduling.eviction_decision import Evict, Situation
from nova_uniserver.policy.scheduling.eviction_plan import Resources
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.outage import Outage
from nova_uniserver.scheduler import request
from nova_uniserver.scheduler.dependencies import WHO, Dependencies
from nova_uniserver.scheduler.preemption.observation import HostReader, RoomRequest
from nova_uniserver.scheduler.refusal import REFUSALS

# Seconds between two polls, and for which a host that has not switched is passed over.
_PAUSE, _PASS_OVER = 0.2, 300.0
# Tries for one request. A host may fail to switch, or another request may take it.
_TRIES = 3


class SwitchBack:
    def __init__(self, deps: Dependencies) -> None:
        self._deps, self._executor = deps, deps.executor
        wanted = cfg.CONF[conf.governor.GROUP].switch_timeout
        self._timeout = min(wanted, libraries.rpc_timeout(cfg.CONF) / 4 / _TRIES)
        self._passed_over: dict[str, float] = {}
        self._outage = Outage(WHO, "switch a host's margins back", reason="switch_back")

    def before_refusal(
        self, select: Callable[[], Any], context: Any, spec: Any
    ) -> Callable[[], Any]:
        """Return a select that switches hosts back, if the request then fits."""
        tries = iter(range(_TRIES))

        def switching() -> Any:
            while True:
                try:
                    return select()
                except REFUSALS:
                    if next(tries, None) is None or not self._free(context, spec):
                        raise

        return switching

    def for_eviction(self, wanted: RoomRequest, situation: Situation) -> bool:
        """Switch back the hosts on which room could be made. Return whether any is."""
        if not self._applies(wanted.newcomer.rank):
            return False
        hosts = _NominalHosts(self._deps, wanted, switchable=self._switchable)
        # The eviction must still have its time after the switch.
        later = situation._replace(now=clock.now() + self._timeout)
        decision = eviction_decision.decide(later, hosts)
        parts = decision.plan.parts if isinstance(decision, Evict) else ()
        chosen = {hosts.states[p.host].host: p.host for p in parts}
        chosen = {name: each for name, each in chosen.items() if each in hosts.extended}
        return bool(chosen) and self._switch(wanted.context, wanted.spec, chosen)

    def _applies(self, rank: Rank) -> bool:
        return (
            abilities.CLAIMS
            and governor.may_switch_back(rank, self._deps.rule)
            and bool(self._deps.placement.traits(marks.EXTENDED, in_use=True))
        )

    def _switchable(self, state: Any) -> bool:
        if marks.status(state.stats).margins is Margins.NOMINAL:
            return False
        summary = host_summary.read(json.loads(state.cpu_info or "{}"))
        failed = clock.monotonic() < self._passed_over.get(state.host, -math.inf)
        return bool(summary and summary.governed and not failed)

    def _free(self, context: Any, spec: Any) -> bool:
        """Switch back hosts with free room. Return whether to try the request again."""
        try:
            rank = request.rank(spec, self._deps.priorities)
            if request.is_rebuild(spec) or not self._applies(rank):
                return False
            context, spec = context.elevated(), spec.obj_clone()
            openings = self._openings(context, spec)
            together = scheduler.group_policy(spec) == "affinity"
            rule, count = self._deps.rule, spec.num_instances
            names = governor.switch_back(openings, rank, rule, count, together=together)
            chosen = {o.host: p for o, p in openings.items() if o.host in (names or ())}
            again = self._switch(context, spec, chosen) if chosen else names is not None
        except (scheduler.IMPOSSIBLE, *REFUSALS):
            return False
        except Exception as error:
            self._outage.failed(error)
            return False
        self._outage.worked()
        return again

    def _openings(self, context: Any, spec: Any) -> dict[governor.Opening, str]:
        """Return the hosts with room that pass the filters, and their providers."""
        nova = self._deps.nova
        question, size = nova.needs(context, spec)
        answer = self._deps.placement.call("GET", f"/allocation_candidates?{question}")
        if not (summaries := answer["provider_summaries"]):
            return {}
        claims = collections.defaultdict[str, list[Any]](list)
        for claim in answer["allocation_requests"]:
            for provider in claim["allocations"]:
                claims[provider].append(claim)
        states, real = list(nova.host_states(context, summaries, spec)), {}
        for state in states:
            state.allocation_candidates = claims[state.uuid]
            real[state.uuid] = marks.status(state.stats)
            if self._switchable(state):
                _show_as_nominal(state)
        openings = {}
        for state in nova.host_manager.get_filtered_hosts(states, spec) or ():
            status = real[state.uuid]
            governed = status != marks.status(state.stats)
            fit, free = _room(summaries[state.uuid]["resources"], size)
            servers = self._passing(state, spec, min(fit, spec.num_instances))
            opening = governor.Opening(state.host, status, servers, governed, free)
            openings[opening] = state.uuid
        return openings

    def _passing(self, state: Any, spec: Any, most: int) -> int:
        """Return how many servers the filters pass on a host that has passed one."""
        nova, spec = self._deps.nova, spec.obj_clone()
        for placed in range(1, most):
            nova.consume(state, spec)
            if not nova.host_manager.get_filtered_hosts([state], spec, placed):
                return placed
        return most

    def _switch(self, context: Any, spec: Any, hosts: Mapping[str, str]) -> bool:
        """Order the hosts back and wait until they publish it. False in a dry run."""
        deadline, server = clock.monotonic() + self._timeout, spec.instance_uuid
        for host in hosts:
            try:
                if not self._order(host, server, deadline):
                    return False
            except (BadInput, Refused, Unreachable) as error:
                self._give_up(host, server, str(error))
                return True
        while late := self._still_extended(context, spec, hosts.values()):
            if clock.monotonic() >= deadline:
                for host in late:
                    why = f"it has not published them within {self._timeout:g} s"
                    self._give_up(host, server, why)
                break
            time.sleep(_PAUSE)
        return True

    def _order(self, host: str, server: str, deadline: float) -> bool:
        def send() -> None:
            # The ticket and the command are one call each.
            timeout = max((deadline - clock.monotonic()) / 2, _PAUSE)
            command = Command(Verb.NOMINAL_MARGINS)
            host_commands.send(self._deps.compute, host, command, timeout=timeout)

        rest = f"host {host} to nominal margins, to make room for server {server}"
        return self._executor.run(
            send, Kind.MARGINS, "order", rest, server, host, reason="switch_back"
        )

    def _still_extended(
        self, context: Any, spec: Any, providers: Collection[str]
    ) -> Sequence[str]:
        states = self._deps.nova.host_states(context, providers, spec)
        return [
            each.host
            for each in states
            if marks.status(each.stats).margins is Margins.EXTENDED
        ]

    def _give_up(self, host: str, server: str, why: str) -> None:
        self._passed_over[host] = clock.monotonic() + _PASS_OVER
        predicate = f"cannot get host {host} back to nominal margins: {why}"
        self._executor.report(
            Kind.MARGINS_FAILED, predicate, server, host, reason="switch_back"
        )


@dataclasses.dataclass(kw_only=True)
class _NominalHosts(HostReader):
    """The hosts as they would be if all that can be switched back had been."""

    switchable: Callable[[Any], bool]
    #: The providers of those hosts.
    extended: set[str] = dataclasses.field(default_factory=set)

    def _tier(self, state: Any) -> int | None:
        if self.switchable(state):
            self.extended.add(state.uuid)
            _show_as_nominal(state)
        return super()._tier(state)


def _show_as_nominal(state: Any) -> None:
    """Change the request's own copy of a host, so that our filter passes it."""
    status = dataclasses.replace(marks.status(state.stats), margins=Margins.NOMINAL)
    state.stats = {**state.stats, **marks.stats(status)}


def _room(classes: Mapping[str, Any], size: Resources) -> tuple[int, float]:
    """Return how many servers fit on a candidate, and the share of it that is free."""
    own = [(classes[name], size[name]) for name in size.keys() & classes.keys()]
    fits = [(each["capacity"] - each["used"]) // need for each, need in own if need]
    shares = [1 - each["used"] / max(each["capacity"], 1) for each, _ in own]
    return min(fits, default=1), min(shares, default=0.0)
