"""Begins the fences that policy/recovery/fencing.py allows, and expires old marks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

from nova_uniserver import clock
from nova_uniserver.cloud.marks.aggregate import (
    FenceCount,
    Marks,
    Order,
    RecoveryRecord,
    RecoveryStage,
)
from nova_uniserver.policy.recovery import fencing, guards, heartbeats
from nova_uniserver.policy.recovery.fencing import (
    FenceAction,
    FenceCase,
    FenceSnapshot,
    FenceStep,
)
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot
from nova_uniserver.recovery.fencing.early import CertainDeath, EarlyChecks
from nova_uniserver.recovery.fencing.fence import Fence, FenceTry, count_name
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


class Watch:
    def __init__(
        self,
        fence: Fence,
        wake_watch: Callable[[], None],
        wake_evacuations: Callable[[], None],
    ) -> None:
        self._early_checks = EarlyChecks(fence, wake_watch)
        #: When the last host that was fenced early should have sent its heartbeat.
        self._early_death = -math.inf
        self._fence, self._wake_evacuations = fence, wake_evacuations
        self._executor, self._mark_store = fence.executor, fence.mark_store
        self._monitor, self._settings = fence.heartbeat_monitor, fence.settings
        self._suspected: set[str] = set()
        self._stopped_by_trouble = False
        self._expired: Marks | None = None
        self._recoveries: tuple[Mapping[str, RecoveryRecord], set[str]] = {}, set()
        #: For hosts that are left alone, whether any server ran there.
        self._servers_ran: dict[str, bool] = {}
        #: When each order was first seen, by its host and itself.
        self._orders: dict[tuple[str, Order], float] = {}
        #: Each host's last fence. Other threads read it, so it is only ever replaced.
        self._tries: Mapping[str, FenceTry] = {}

    def act(self, snapshot: FleetSnapshot) -> None:
        """Decide on each host after a poll, and carry the decisions out."""
        settings, marks, now = self._settings, snapshot.marks, clock.monotonic()
        self._orders = {key: self._orders.get(key, now) for key in marks.orders.items()}
        self._report_trouble(snapshot)
        deaths = self._early_checks.certain_deaths(snapshot)
        observed = self._observe(snapshot, deaths)
        plan = fencing.plan_fences(observed, settings.guards, settings.retry_interval)
        begun = {}
        for case in observed.cases:
            host = case.host.name
            with self._executor.isolating(host):
                for action in plan[host]:
                    if action.step is FenceStep.BEGIN:
                        begun[host] = self._new_try(case, snapshot, deaths.get(host))
                    else:
                        self._carry_out(action, host, marks)
                if case.suspected and self._is_back(case):
                    self._clear_suspicion(host)
        # In this order, more_expected() never misses a host.
        self._tries = {**self._tries, **begun}
        for each in begun.values():
            self._fence.start(each, self._wake_evacuations)
        quiet = {case.host.name: case.host.quiet for case in observed.cases}
        self._suspected.update(begun)
        self._suspected.update(h for h in quiet if quiet[h] >= settings.guards.silence)
        records, services = marks.records, snapshot.services
        # The evacuations go by this poll's flags, whoever has set them.
        down = {
            host for host in records if host in services and services[host].forced_down
        }
        changed = (records, down) != self._recoveries
        if changed or any(map(self._monitor.beating, records)):
            self._recoveries = records, down
            self._wake_evacuations()
        if marks is not self._expired:
            self._expired = marks
            self._expire_marks(snapshot)

    def more_expected(self) -> bool:
        """Return whether another host is about to be fenced.

        Its servers belong in the same order, and Nova would still send others to it.
        """
        snapshot, silence = self._monitor.snapshot, self._settings.guards.silence
        since = clock.monotonic() - silence
        # An order has to wait for the end of a try that is under way.
        # The orders for a zone take turns, which can take long.
        in_turns = any(t.case.zone and t.began > since for t in self._tries.values())
        if any(
            (seen > since or (order.zone and in_turns)) and self._untried(host, seen)
            for (host, order), seen in self._orders.items()
        ):
            return True
        if any(t.running and t.first and t.began > since for t in self._tries.values()):
            return True
        return snapshot is not None and any(
            heartbeats.late(host.quiet, silence)
            # It may have died with a host that has been fenced early.
            or snapshot.taken - host.quiet <= self._early_death
            for host in snapshot.hosts.values()
            if host.overdue and host.expected_up and host.name not in self._suspected
        )

    def _observe(
        self, snapshot: FleetSnapshot, deaths: Mapping[str, CertainDeath]
    ) -> FenceSnapshot:
        """Add our own fences to the snapshot, and leave out the ordinary hosts."""
        marks, silence = snapshot.marks, self._settings.guards.silence
        stuck = self._fence.storage.lost_hosts()
        notable = self._suspected.union(marks.orders, marks.records, deaths, stuck)
        cases = [
            self._case(name, snapshot)._replace(
                dead=deaths[name].reason if name in deaths else None,
                # Once its heartbeat has stopped, it is judged as any other host.
                storage_lost=None if host.overdue else stuck.get(name),
            )
            for name, host in snapshot.hosts.items()
            if host.quiet >= silence or name in notable
        ]
        since = snapshot.time - guards.WINDOW
        recent = [
            count.event for count in marks.fence_counts.values() if count.time > since
        ]
        recent += [
            each.case.host.failure_domain
            for host, each in self._tries.items()
            if each.ended >= snapshot.taken and host not in marks.records
        ]
        return FenceSnapshot(cases, snapshot.fleet, recent, snapshot.lag)

    def _case(self, host: str, snapshot: FleetSnapshot) -> FenceCase:
        stored, last = snapshot.marks.orders.get(host), self._tries.get(host)
        void = bool(stored and stored.stamp != snapshot.services[host].stamp)
        order, record = None if void else stored, _record(host, snapshot)
        return FenceCase(
            snapshot.hosts[host],
            seen_alive=snapshot.pulses[host].changes > 0,
            suspected=host in self._suspected,
            since_try=snapshot.taken - last.ended if last else math.inf,
            has_order=bool(order),
            new_order=bool(order and self._untried(host, self._orders[host, order])),
            vouched_off=bool(order and order.confirm_off),
            zone=order.zone if order else None,
            void_order=void,
            marked=bool(record),
            fence_unfinished=bool(record and record.stage == RecoveryStage.FENCING),
            recovering=bool(record and record.stage != RecoveryStage.RETURNING),
            marked_ordered=bool(record and record.ordered),
        )

    def _untried(self, host: str, seen: float) -> bool:
        """Return whether no fence has begun with the order that was first seen then."""
        last = self._tries.get(host)
        return not (last and last.case.has_order and last.began >= seen)

    def _new_try(
        self, case: FenceCase, snapshot: FleetSnapshot, death: CertainDeath | None
    ) -> FenceTry:
        host = case.host.name
        witnesses = [] if case.ordered else self._monitor.witnesses()
        service, record = snapshot.services[host], _record(host, snapshot)
        job = FenceTry(case, service, record, witnesses, self._tries.get(host))
        if death:
            job.level = death.level
            due = snapshot.taken - case.host.missed + self._settings.watch_interval
            self._early_death = max(self._early_death, due)
        return job

    def _carry_out(self, action: FenceAction, host: str, marks: Marks) -> None:
        step, reason = action

        def report(kind: Kind, words: str) -> None:
            predicate = f"{words}, because {reason}"
            self._executor.report_once(kind, predicate, host=host, reason=reason.code)

        def write(verb: str, what: str, *changes: tuple[type, str, object]) -> None:
            store = functools.partial(self._mark_store.write, *changes)
            rest = f"{what} host {host}, because {reason}"
            self._executor.run(
                store, Kind.CANCELLED, verb, rest, host=host, reason=reason.code
            )

        if step is FenceStep.SUSPECT:
            report(Kind.SILENT, f"suspects host {host}")
        elif step is FenceStep.EXPECT:
            report(Kind.MAINTENANCE, f"leaves the silent host {host} alone")
        elif step is FenceStep.WAIT:
            report(Kind.WAITING, f"waits with host {host}")
        elif step is FenceStep.REFUSE:
            report(Kind.UNFENCED, f"does not fence host {host}")
        elif step is FenceStep.LEAVE_ALONE:
            if host not in self._servers_ran:
                servers = self._fence.compute.servers_on(host)
                self._servers_ran[host] = any(each.running for each in servers)
            if self._servers_ran[host]:
                report(Kind.UNFENCED, f"does not fence host {host}, where servers ran")
        elif step is FenceStep.DROP_ORDER:
            write("drop", "the order to recover", (Order, host, None))
        elif step is FenceStep.CANCEL:
            record = marks.records[host]
            # A host that we forced down earlier still has to be released.
            kept = dataclasses.replace(record, stage=RecoveryStage.RETURNING)
            change = RecoveryRecord, host, kept if record.forced else None
            uncount = FenceCount, count_name(host, record), None
            write("cancel", "the recovery of", change, uncount)

    def _is_back(self, case: FenceCase) -> bool:
        last = self._tries.get(case.host.name)
        # A host without storage has had a heartbeat all along.
        stuck = case.storage_lost or (last and last.running and last.case.storage_lost)
        return not (stuck or case.host.overdue) and self._monitor.beating(
            case.host.name
        )

    def _clear_suspicion(self, host: str) -> None:
        self._suspected.remove(host)
        self._monitor.responsive.discard(host)
        self._servers_ran.pop(host, None)
        self._tries = {h: t for h, t in self._tries.items() if h != host or t.running}
        self._executor.clear_alerts(host)
        sentence = f"Host {host} has a heartbeat again"
        events.emit(Kind.RECOVERED, sentence, host=host, reason="heartbeat_back")

    def _report_trouble(self, snapshot: FleetSnapshot) -> None:
        fleet, report = snapshot.fleet, self._executor.report
        if fleet.trouble and fleet.silent and not self._stopped_by_trouble:
            self._stopped_by_trouble = True
            reason, details, _ = fleet.trouble
            predicate = f"fences no host, because {reason}: {details}"
            report(Kind.FENCING_STOPPED, predicate, reason=reason.code)
        elif self._stopped_by_trouble and not fleet.unstable:
            self._stopped_by_trouble = False
            predicate = "may fence again, because the fleet is stable"
            report(Kind.RECOVERED, predicate, reason="fleet_stable")

    def _expire_marks(self, snapshot: FleetSnapshot) -> None:
        marks, store, now = snapshot.marks, self._mark_store, snapshot.time
        old: list[tuple[type, str, None]] = [
            (FenceCount, name, None)
            for name, count in marks.fence_counts.items()
            if count.time <= now - guards.WINDOW
        ]
        old += [
            (RecoveryRecord, host, None)
            for host in marks.records
            if host in snapshot.services and not _record(host, snapshot)
        ]
        if old:
            self._executor.write(lambda: store.write(*old))
        for rack in set(marks.racks.values()):
            if rack.quarantine and rack.quarantine.until <= now:
                self._executor.write(functools.partial(store.quarantine, rack, None))


def _record(host: str, snapshot: FleetSnapshot) -> RecoveryRecord | None:
    """Return the host's mark, unless it is that of an earlier host of the same name."""
    record = snapshot.marks.records.get(host)
    return record if record and record.service == snapshot.services[host].id else None
