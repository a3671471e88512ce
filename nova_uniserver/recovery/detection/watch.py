"""Decides for each silent host whether its fence begins, and tidies the marks."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    NAME,
    FenceCount,
    Marks,
    MarkStore,
    Order,
    RecoveryRecord,
    RecoveryStage,
)
from nova_uniserver.policy.recovery import guards, heartbeats
from nova_uniserver.policy.recovery.guards import GuardSettings, Watched
from nova_uniserver.recovery import WHO
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot, HeartbeatMonitor
from nova_uniserver.recovery.fencing.fence import SuspectHost, tally_name
from nova_uniserver.recovery.fencing.threads import FenceThreads
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

# Sound hosts that are asked too, to learn whether an unanswered probe means anything.
_WITNESSES = 3


@dataclasses.dataclass
class Watch:
    compute: ComputeApi
    board: MarkStore
    heartbeat_monitor: HeartbeatMonitor
    fences: FenceThreads
    executor: Executor
    settings: GuardSettings
    wake_evacuations: Callable[[], None]

    def __post_init__(self) -> None:
        self._silent: set[str] = set()
        self._troubled = False
        self._tidied: Marks | None = None
        self._unreadable: set[str] = set()
        self._records: Mapping[str, RecoveryRecord] = {}
        #: For hosts that are off limits, whether any server ran there.
        self._occupied: dict[str, bool] = {}
        #: When each order was first seen, with its host.
        self._orders: dict[tuple[str, Order], float] = {}

    def act(self, sight: FleetSnapshot) -> None:
        self._report_trouble(sight)
        now, orders = time.monotonic(), sight.marks.orders.items()
        self._orders = {each: self._orders.get(each, now) for each in orders}
        suspects: list[SuspectHost] = []
        for host in sight.hosts.values():
            with self.executor.isolating(host.name):
                if host.quiet < self.settings.silence:
                    self._acquit(host.name, sight)
                elif suspect := self._suspect(host, sight, suspects):
                    suspects.append(suspect)
        self.fences.begin(suspects)
        self._silent.update(filter(self.heartbeat_monitor.silent, sight.hosts))
        records = sight.marks.records
        if records != self._records or any(
            map(self.heartbeat_monitor.beating, records)
        ):
            self._records = records
            self.wake_evacuations()
        self._expire(sight)

    def more_expected(self) -> bool:
        """Whether another host is about to be fenced.

        Its servers belong in the same order, and Nova would still send others to it.
        """
        sight, silence = self.heartbeat_monitor.sight, self.settings.silence
        # An order has to wait for the end of a try that is under way.
        if any(
            time.monotonic() - seen < silence and not self.fences.on_order(host, seen)
            for (host, _), seen in self._orders.items()
        ):
            return True
        return self.fences.fresh(silence) or any(
            heartbeats.late(host.quiet, silence)
            and host.name not in self._silent
            and not (host.down or guards.off_limits(host))
            for host in (sight.hosts.values() if sight else ())
        )

    def _suspect(
        self, host: Watched, sight: FleetSnapshot, others: list[SuspectHost]
    ) -> SuspectHost | None:
        name, service = host.name, sight.services[host.name]
        order, record = self._order(name, sight), sight.marks.records.get(name)
        record = record if record and record.service == service.id else None
        if host.down and not order:
            why = "somebody else has forced it down"
            self._cancel(name, sight, why)
            if not record and not self.fences.since(name, sight.taken):
                self._leave_alone(name, f"{why}, or its mark has been deleted")
            return None
        if name not in self._silent:
            why = f"it has sent no heartbeat for {host.quiet:.0f} s"
            self.executor.report_once(
                Kind.SILENT, f"suspects host {name}, because {why}", host=name
            )
        new = order and not self.fences.on_order(name, self._orders[name, order])
        if not self.fences.due(name, sight.taken, new_order=bool(new)):
            return None
        ordered = bool(
            order
            or (record and record.ordered and record.stage != RecoveryStage.RETURNING)
        )
        if why_not := guards.off_limits(host, ordered=ordered):
            self._leave_alone(name, why_not)
            return None
        if not (ordered or self._allowed(host, record, sight, others)):
            return None
        sound = (
            h
            for h in sight.hosts
            if self.heartbeat_monitor.beating(h) and not sight.hosts[h].down
        )
        witnesses = [] if ordered else list(itertools.islice(sound, _WITNESSES))
        return SuspectHost(
            service, host.event, host.quiet, record, order, ordered, witnesses
        )

    def _allowed(
        self,
        host: Watched,
        record: RecoveryRecord | None,
        sight: FleetSnapshot,
        others: list[SuspectHost],
    ) -> bool:
        name = host.name
        # After a slow poll, hosts that stopped with this one may not look late yet.
        if host.quiet < self.settings.silence + sight.lag:
            return False
        if sight.unsettled:
            if not sight.trouble and guards.overdue(host, self.settings):
                self._leave_alone(name, "the list of heartbeats does not settle")
            elif not sight.trouble:
                why = "settle_time has not passed since an outage, or its own start"
                self.executor.report_once(
                    Kind.WAITING, f"waits with host {name}, because {why}", host=name
                )
            return False
        if record and record.stage != RecoveryStage.RETURNING:
            return True
        tallies, since = sight.marks.tallies.values(), time.time() - guards.WINDOW
        recent = [tally.event for tally in tallies if tally.time > since]
        begun = [*self.fences.running(), *others]
        recent += [s.event for s in begun if s.service.host not in sight.marks.records]
        if why_not := guards.over_limit(host, recent, self.settings):
            self.executor.report_once(
                Kind.UNFENCED,
                f"does not fence host {name}, because {why_not}",
                host=name,
            )
        return not why_not

    def _leave_alone(self, host: str, why: str) -> None:
        if host not in self._occupied:
            servers = self.compute.servers_on(host)
            self._occupied[host] = any(server.running for server in servers)
        if self._occupied[host]:
            predicate = f"does not fence host {host}, where servers ran, because {why}"
            self.executor.report_once(Kind.UNFENCED, predicate, host=host)

    def _order(self, host: str, sight: FleetSnapshot) -> Order | None:
        order = sight.marks.orders.get(host)
        if self.fences.since(host, sight.taken):
            return None
        if order and order.stamp != sight.services[host].stamp:
            self.executor.run(
                lambda: self.board.write((Order, host, None)),
                Kind.CANCELLED,
                "drop",
                f"the order to recover host {host}, as its service has changed since",
                host=host,
            )
            return None
        return order

    def _acquit(self, host: str, sight: FleetSnapshot) -> None:
        self._order(host, sight)
        if not sight.pulses[host].changes:
            return
        self._cancel(host, sight, "its heartbeat is back")
        if host in self._silent and self.heartbeat_monitor.beating(host):
            self._silent.remove(host)
            self.heartbeat_monitor.responsive.discard(host)
            self._occupied.pop(host, None)
            self.fences.forget(host)
            self.executor.clear_alerts(host)
            events.emit(Kind.RECOVERED, f"Host {host} has a heartbeat again", host=host)

    def _cancel(self, host: str, sight: FleetSnapshot, why: str) -> None:
        record = sight.marks.records.get(host)
        if (
            not record
            or record.stage != RecoveryStage.FENCING
            or self.fences.since(host, sight.taken)
        ):
            return
        # One that we forced down earlier still has to be released.
        kept = (
            dataclasses.replace(record, stage=RecoveryStage.RETURNING)
            if record.forced
            else None
        )
        self.executor.run(
            lambda: self.board.write(
                (RecoveryRecord, host, kept),
                (FenceCount, tally_name(host, record), None),
            ),
            Kind.CANCELLED,
            "cancel",
            f"the recovery of host {host}, because {why}",
            host=host,
        )

    def _report_trouble(self, sight: FleetSnapshot) -> None:
        trouble, silence = sight.trouble, self.settings.silence
        matters = any(
            host.quiet >= silence and not (host.down or guards.off_limits(host))
            for host in sight.hosts.values()
        )
        if trouble and matters and not self._troubled:
            self._troubled = True
            sentence = (
                f"{WHO} fences no host, because {trouble.cause}: {trouble.details}"
            )
            events.emit(Kind.FENCING_STOPPED, sentence)
        elif self._troubled and not sight.unsettled:
            self._troubled = False
            events.emit(
                Kind.RECOVERED,
                f"{WHO} may fence again, as the fleet has settled",
            )

    def _expire(self, sight: FleetSnapshot) -> None:
        marks, now = sight.marks, time.time()
        if marks is self._tidied:
            return
        self._tidied = marks
        for key in self._unreadable - set(marks.unreadable):
            self.executor.clear_alerts(key)
        self._unreadable = set(marks.unreadable)
        for key in marks.unreadable:
            predicate = f"cannot read {key}; unset it in aggregate {NAME}"
            self.executor.report_once(Kind.FAULT, predicate, topic=key)
        old: list[tuple[type, str, None]] = [
            (FenceCount, name, None)
            for name, tally in marks.tallies.items()
            if tally.time <= now - guards.WINDOW
        ]
        # A host of the same name that was registered anew.
        old += [
            (RecoveryRecord, host, None)
            for host, record in marks.records.items()
            if host in sight.services and sight.services[host].id != record.service
        ]
        if old:
            self.executor.write(lambda: self.board.write(*old))
        for rack in set(marks.racks.values()):
            if rack.quarantine and rack.quarantine.until <= now:
                self.executor.write(
                    functools.partial(self.board.quarantine, rack, None)
                )
