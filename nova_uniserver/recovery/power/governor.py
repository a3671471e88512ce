"""Tells the governed hosts which margins to run at: observe, decide, act.

The decision is in policy/power/governor.py. Nothing is stored. The hosts publish their
margins and their setbacks, and a successor renews each lease in its first round.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud import host_commands
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.host_commands import Command, Verb
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore
from nova_uniserver.cloud.marks.power import PowerStore
from nova_uniserver.cloud.placement import PlacementApi, Usage
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health.margins import MarginHistory, Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.power import governor
from nova_uniserver.policy.power.governor import Snapshot, Switch
from nova_uniserver.policy.scheduling import placement
from nova_uniserver.policy.scheduling.eviction_plan import Resources, total
from nova_uniserver.policy.scheduling.placement import (
    HighPriorityHosts,
    PlacementSettings,
)
from nova_uniserver.recovery.detection.heartbeats import HeartbeatMonitor
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status import hosts, settings_in_force

# Seconds for which a host's answer is awaited. The other hosts wait meanwhile.
_TIMEOUT = 15.0
# Rounds for which a host that has not taken an order to extend is passed over.
_ROUNDS_SKIPPED = 5


class Governor:
    def __init__(
        self, monitor: HeartbeatMonitor, executor: Executor, options: cfg.ConfigOpts
    ) -> None:
        access, group = conf.auth.access(options), options[conf.governor.GROUP]
        self._compute, self._placement = ComputeApi(access), PlacementApi(access)
        self._monitor, self._executor = monitor, executor
        self._settings = conf.governor.settings(options)
        self._rule = self._own_rule = conf.placement.settings(options)
        self._priorities = conf.priority.settings(options)
        self._interval: float = group.interval
        self._lease: int = group.lease
        self._forecast = governor.Forecast()
        #: By host, when its lease is due for renewal, and until when it is passed over.
        self._due: dict[str, float] = {}
        self._skipped: dict[str, float] = {}

    def run(self) -> float:
        """Run one round, and return the seconds until the next."""
        decision = governor.decide(self._observe(), self._settings)
        for switch in decision.switches:
            with self._ordering(switch.host):
                self._switch(switch)
        for host in decision.renewals:
            if clock.monotonic() >= self._due.get(host, -math.inf):
                with self._ordering(host):
                    self._renew(host)
        return self._interval

    def _observe(self) -> Snapshot:
        marks = MarkStore(self._compute).read()
        found, self._rule = hosts.hosts(self._compute, marks), self._strictest(marks)
        hot = PowerStore(self._compute).read().hot.at(clock.now())
        usages = self._placement.usages("MEMORY_MB")
        servers, high = collections.defaultdict[str, list[Server]](list), []
        for server in self._compute.servers({}):
            if server.host:
                servers[server.host].append(server)
                if server.rank(self._priorities).high:
                    high.append(server)
        now, fleet = clock.now(), self._monitor.snapshot
        self._forecast = governor.forecast(
            self._forecast, now, _size(high), self._settings
        )
        enabled = [each for each in found.values() if not each.service.disabled]
        failing = sum(each.status.state is not State.RELIABLE for each in enabled)
        census = placement.Census(failing, len(enabled))
        return Snapshot(
            now,
            [
                self._host(each, usages.get(each.provider), servers[name], hot)
                for name, each in found.items()
                if self._answers(each)
            ],
            self._forecast,
            self._rule,
            trouble=not fleet
            or fleet.trouble is not None
            or placement.in_trouble(census, self._rule),
        )

    def _strictest(self, marks: Marks) -> PlacementSettings:
        """Return the placement rule, which may be set on the schedulers alone."""
        nominal = HighPriorityHosts.NOMINAL
        for each in settings_in_force.running(marks):
            if each.values.get("[uniserver] high_priority_hosts") == nominal:
                return dataclasses.replace(self._own_rule, high_priority_hosts=nominal)
        return self._own_rule

    def _answers(self, host: hosts.HostOverview) -> bool:
        fleet = self._monitor.snapshot
        late = fleet and host.name in fleet.hosts and self._monitor.late(host.name)
        return host.alive and not late and not (host.summary and host.summary.stopped)

    def _host(
        self,
        host: hosts.HostOverview,
        usage: Usage | None,
        servers: list[Server],
        hot: Collection[str],
    ) -> governor.Host:
        # Placement leaves out a host whose memory is all in use.
        used, free = _size(servers), _sized(usage.free if usage else {})
        history = host.summary.margin_history if host.summary else MarginHistory()
        ranks = [each.rank(self._priorities) for each in servers]
        return governor.Host(
            host.name,
            host.status,
            total([_sized(usage.used) if usage else used, free]),
            free,
            governed=bool(host.summary and host.summary.governed),
            protected=any(each.high or each.exempt for each in ranks),
            # A lower voltage saves mostly on the processors that are in use.
            saving=1 + used["VCPU"],
            nominal_until=max(history.waits_until, self._skipped.get(host.name, 0)),
            usable=host.usable and host.name not in hot,
            paused=host.paused_until is not None,
        )

    def _switch(self, switch: Switch) -> None:
        host, margins, reason = switch
        self._executor.run(
            functools.partial(self._order, host, margins),
            Kind.MARGINS,
            "order",
            f"host {host} to {margins} margins, because {reason}",
            host=host,
            reason=reason.code,
        )

    def _renew(self, host: str) -> None:
        self._executor.write(functools.partial(self._order, host, Margins.EXTENDED))

    @contextlib.contextmanager
    def _ordering(self, host: str) -> Iterator[None]:
        """Report a refusal or a fault, and go on with the other hosts."""
        topic = f"margins of {host}"
        with self._executor.isolating(host):
            try:
                yield
            except BadInput as error:
                text = f"leaves the margins as they are, because {error}"
                self._executor.report_once(
                    Kind.REFUSED, text, host=host, topic=topic, reason="host_refuses"
                )
            else:
                self._executor.clear_alerts(topic)

    def _order(self, host: str, margins: Margins) -> None:
        command = Command(Verb.NOMINAL_MARGINS)
        if margins is Margins.EXTENDED:
            regardless = governor.extends_protected(self._rule, self._settings)
            verb = Verb.EXTEND_REGARDLESS if regardless else Verb.EXTEND_MARGINS
            command = Command(verb, self._lease)
        began = clock.monotonic()
        self._skipped[host] = clock.now() + _ROUNDS_SKIPPED * self._interval
        host_commands.send(self._compute, host, command, timeout=_TIMEOUT)
        del self._skipped[host]
        self._due[host] = began + self._lease / conf.governor.RENEWALS


def _size(servers: Iterable[Server]) -> Resources:
    flavors = [each.flavor for each in servers]
    return {
        "VCPU": sum(each["vcpus"] for each in flavors),
        "MEMORY_MB": sum(each["ram"] for each in flavors),
    }


def _sized(amounts: Mapping[str, int]) -> Resources:
    """Return the processors, shared or dedicated, and the memory."""
    processors = amounts.get("VCPU", 0) + amounts.get("PCPU", 0)
    return {"VCPU": processors, "MEMORY_MB": amounts.get("MEMORY_MB", 0)}
