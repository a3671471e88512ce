"""Parks idle hosts, and wakes them.

policy/power/parking.py decides which hosts are needed, and policy/power/cycle.py what
is due for each. A stage is written before its step is taken, so a successor finds it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud import host_commands
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.host_commands import Command, Verb
from nova_uniserver.cloud.marks.aggregate import (
    Maintenance,
    MaintenanceEnd,
    Marks,
    MarkStore,
)
from nova_uniserver.cloud.marks.parking import OWNER, Parking, ParkingOrder, Wanted
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.power import cycle, demand, parking
from nova_uniserver.policy.power.cycle import (
    CycleAction,
    CycleSettings,
    CycleStep,
    Holder,
    HostCycle,
)
from nova_uniserver.policy.power.demand import Demand
from nova_uniserver.policy.power.parking import Action, ParkingSettings, Step
from nova_uniserver.policy.power.stage import ParkingStage
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.recovery.detection.heartbeats import FleetSnapshot
from nova_uniserver.recovery.fencing.agents import AgentFailed
from nova_uniserver.recovery.moves.drains import Drains
from nova_uniserver.recovery.power.jobs import Jobs, Postponed
from nova_uniserver.recovery.power.observation import FleetObserver
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.status.maintenance import SETTLE_TIME

# Seconds between two decisions while a host is being emptied.
_WHILE_EMPTYING = 10.0
_Change = tuple[type[Any], str, Any]


@dataclasses.dataclass
class _Progress:
    """What this service knows of a host's present stage. A successor needs none."""

    mark: Parking
    #: When it first saw the stage, on the monotonic clock.
    seen: float
    own: bool = False


@dataclasses.dataclass
class Parker:
    observer: FleetObserver
    mark_store: MarkStore
    fleet: Fleet
    drains: Drains
    victims: Callable[[], Sequence[Server]]
    executor: Executor
    settings: ParkingSettings
    cycle_settings: CycleSettings
    #: The seconds between two decisions, and between two rounds.
    interval: float
    watch_interval: float
    wake_loop: Callable[[], None]
    #: Tells the moves that wait for room of a host that has returned to service.
    offer_room: Callable[[], None]

    def __post_init__(self) -> None:
        self._monitor, self._switches = self.observer.monitor, self.observer.switches
        self._jobs = Jobs(self.wake_loop)
        self._progress: dict[str, _Progress] = {}
        self._demand: Mapping[str, Demand] = {}
        self._decided, self._circumstances = -math.inf, object()
        self._last: Marks | None = None
        self._evictions = demand.EvictionCounter()

    def has_work(self, marks: Marks) -> bool:
        """Return whether a round is needed. Hosts may be left from an earlier run."""
        held = any(each.roll == OWNER for each in marks.maintenance.values())
        left = held or marks.parking or marks.parking_orders or marks.wanted
        return self.cycle_settings.enabled or bool(left)

    def run(self) -> float | None:
        """Observe, decide and act once. Return the seconds to the next round."""
        snapshot = self._monitor.snapshot
        if not (snapshot and self.has_work(snapshot.marks)):
            return self.watch_interval if self.cycle_settings.enabled else None
        marks = self._marks(snapshot)
        hosts = {*marks.parking, *marks.maintenance} & snapshot.services.keys()
        for host in sorted(hosts):
            with self.executor.isolating(host):
                facts = self._facts(host, marks, snapshot)
                if action := cycle.next_step(facts, self.cycle_settings):
                    self._follow(host, action, marks)
        if self._last:
            self._expire(marks)
        if not self.observer.compute.is_newer_than_ocata():
            text = "parks no host, because Ocata cannot pass a command to a host"
            self.executor.report_once(
                Kind.WAITING, text, topic=OWNER, reason="old_nova"
            )
        elif self.cycle_settings.enabled:
            self._decide_if_due(snapshot)
        elif any(each.spare for each in marks.parking_orders.values()):
            text = "parks no spare, because [uniserver_power] enabled is off"
            self.executor.report_once(
                Kind.WAITING, text, topic=OWNER, reason="parking_off"
            )
        return self.watch_interval

    def _marks(self, snapshot: FleetSnapshot) -> Marks:
        """Return the poll's marks, or newer ones if we have written or they differ."""
        if self._last and _relevant(self._last) == _relevant(snapshot.marks):
            return snapshot.marks
        self._last = self.mark_store.read()
        return self._last

    def _facts(self, host: str, marks: Marks, snapshot: FleetSnapshot) -> HostCycle:
        mark, now = marks.parking.get(host, Parking()), clock.now()
        service, progress = snapshot.services[host], self._progress_of(host, mark)
        order, wanted = marks.parking_orders.get(host), marks.wanted.get(host)
        failed_at = -math.inf if mark.wake_failed is None else mark.wake_failed
        reading = self._jobs.state(host, mark.since, CycleStep.READ_POWER)
        request = CycleStep.SWITCH_ON if mark.stage.off else CycleStep.ASK
        return HostCycle(
            mark.stage,
            now - mark.since,
            now - failed_at,
            mark.overdue,
            _holder(marks.maintenance.get(host)),
            paused=marks.paused(host),
            disabled=service.disabled_by_operator,
            failed=host in marks.records or service.forced_down,
            late=self._monitor.late(host),
            beating=service.up and self._monitor.beat_since(host, progress.seen),
            stuck=self.drains.is_stuck(host),
            own_stage=progress.own,
            request=self._jobs.state(host, mark.since, request),
            reads_off=reading.done and not reading.error,
            order_age=now - order.time if order and now < order.awake_until else None,
            wanted=wanted.priority if wanted else None,
            wanted_by_victim=bool(wanted and wanted.victim),
        )

    def _progress_of(self, host: str, mark: Parking) -> _Progress:
        known = self._progress.get(host)
        if not known or (known.mark.stage, known.mark.since) != (
            mark.stage,
            mark.since,
        ):
            known = self._progress[host] = _Progress(mark, clock.monotonic())
            self._jobs.forget(host)
        return known

    def _follow(self, host: str, action: CycleAction, marks: Marks) -> None:
        step, why = action
        mark = marks.parking.get(host, Parking())
        write = functools.partial(self._write, host, marks, why)
        if step in (CycleStep.RETURN, CycleStep.RETURN_FAILED):
            self._return(host, marks, why, alert=step is CycleStep.RETURN_FAILED)
        elif step is CycleStep.HOLD:
            write("keep", "host {} out of service", *_hold(host))
        elif step is CycleStep.PARK:
            write("park", "host {}", (Parking, host, _enter(mark, ParkingStage.PARKED)))
        elif step is CycleStep.ALERT:
            change = Parking, host, dataclasses.replace(mark, overdue=True)
            write("leave", "host {} as it is", change, alert=True)
        elif step is CycleStep.WAKE:
            write("wake", "host {}", (Parking, host, _enter(mark, ParkingStage.WAKING)))
        elif step is CycleStep.LEAVE_OFF:
            change = Parking, host, _enter(mark, ParkingStage.PARKED)
            write("leave", "host {} off", change)
        elif step is CycleStep.GIVE_UP:
            parked = _enter(mark, ParkingStage.PARKED)
            parked = dataclasses.replace(parked, overdue=True, wake_failed=parked.since)
            changes = (Parking, host, parked), (Wanted, host, None)
            write("fail", "to wake host {}", *changes, alert=True)
        elif step is CycleStep.READ_POWER:
            # A BMC may lock an account that is used too often.
            pause = self.interval if mark.overdue else 2 * self.watch_interval
            job = functools.partial(self._confirm_parked, host, marks)
            self._jobs.start(host, mark.since, step, job, again_after=pause)
        else:
            act = self._ask if step is CycleStep.ASK else self._switch_on
            self._jobs.start(
                host, mark.since, step, functools.partial(act, host, marks)
            )

    def _ask(self, host: str, marks: Marks) -> None:
        def send() -> None:
            try:
                host_commands.send(self.observer.compute, host, Command(Verb.SHUT_DOWN))
            except (Refused, Unreachable) as error:
                # Its shutdown may have cut the answer off.
                events.LOG.info("Host %s may not be shutting down: %s", host, error)

        self._act_if_unchanged(host, marks, send)

    def _switch_on(self, host: str, marks: Marks) -> None:
        self._act_if_unchanged(
            host, marks, lambda: self._switches.switch_on(host, marks)
        )

    def _act_if_unchanged(
        self, host: str, marks: Marks, act: Callable[[], None]
    ) -> None:
        if self._has_changed(host, marks) or not self.executor.write(act):
            raise Postponed

    def _has_changed(self, host: str, marks: Marks) -> bool:
        return _of_host(self.mark_store.read(), host) != _of_host(marks, host)

    def _confirm_parked(self, host: str, marks: Marks) -> None:
        self._switches.confirm_off(host, marks)
        if not self.observer.is_empty(host):
            raise AgentFailed("it has servers")

    def _return(
        self, host: str, marks: Marks, why: Reason, *, alert: bool = False
    ) -> None:
        """End the host's parking. An operator's maintenance stays."""
        old, held = marks.parking.get(host, Parking()), marks.maintenance.get(host)
        new = dataclasses.replace(_enter(old, ParkingStage.ON), wake_failed=None)
        if not old.stage.off:
            new = dataclasses.replace(new, called_off=new.since)
        changes: list[_Change] = [(Parking, host, new), (Wanted, host, None)]
        if held and held.roll == OWNER:
            end = MaintenanceEnd(held.since, new.since)
            changes += [(MaintenanceEnd, host, end), (Maintenance, host, None)]
        rest = "the parking of host {}"
        if self._write(host, marks, why, "end", rest, *changes, alert=alert):
            self.offer_room()

    def _write(
        self,
        host: str,
        marks: Marks,
        why: Reason,
        verb: str,
        rest: str,
        *changes: _Change,
        alert: bool = False,
    ) -> bool:
        """Store and report a step, unless the marks on which it rests have changed."""
        if not self.executor.dry_run:
            self._last = None
            if self._has_changed(host, marks):
                return False
        written = self.executor.run(
            lambda: self.mark_store.write(*changes),
            Kind.PARKING_FAILED if alert else Kind.PARKING,
            verb,
            f"{rest.format(host)}, because {why}",
            host=host,
            topic=f"parking of {host}",
            reason=why.code,
        )
        for kind, _, mark in changes:
            if written and kind is Parking:
                self._progress_of(host, mark).own = True
                self.wake_loop()
        return written

    def _expire(self, marks: Marks) -> None:
        """Remove the marks that no longer mean anything."""
        now, settings = marks.read_at, self.settings
        memory = max(
            parking.CYCLE_WINDOW, settings.min_on_time, settings.retry_interval
        )
        memory *= self.cycle_settings.enabled
        old: list[_Change] = [
            (Parking, host, None)
            for host, mark in marks.parking.items()
            if mark.stage is ParkingStage.ON and now - mark.since >= memory
        ]
        old += [
            (ParkingOrder, host, None)
            for host, order in marks.parking_orders.items()
            if not order.spare and now >= order.awake_until
        ]
        old += [
            (Wanted, host, None)
            for host, wanted in marks.wanted.items()
            if marks.parking_stage(host) is ParkingStage.ON
            or now - wanted.time > settings.wake_timeout
        ]
        if old and not self.executor.dry_run:
            if _relevant(self.mark_store.read()) == _relevant(marks):
                self.executor.write(lambda: self.mark_store.write(*old))
            self._last = None

    def _decide_if_due(self, snapshot: FleetSnapshot) -> None:
        marks, victims, now = self._marks(snapshot), self.victims(), clock.monotonic()
        evictions = self._evictions.count({each.id for each in victims}, now)
        stages = {each.stage for each in marks.parking.values()}
        # A change in any of these is worth a decision at once.
        circumstances = (
            {h for h in snapshot.hosts if self._is_out(h, snapshot)},
            self.drains.failing_hosts(),
            {each.id for each in victims},
            snapshot.fleet.unstable,
            _relevant(marks),
        )
        interval = self.interval
        if ParkingStage.EMPTYING in stages:
            interval = min(interval, _WHILE_EMPTYING)
        if circumstances == self._circumstances and now - self._decided < interval:
            return
        marks = self._last = self.mark_store.read()
        fleet = parking.Fleet(
            marks.read_at,
            self.observer.hosts(marks),
            self._demand,
            self.observer.shortages(victims),
            in_trouble=snapshot.fleet.unstable or self.fleet.in_trouble() is not False,
            paused=marks.paused(),
            evictions=evictions,
        )
        plan = parking.decide(fleet, self.settings)
        self._demand, self._circumstances = plan.demand, circumstances
        self._decided = now
        for action in plan.actions:
            with self.executor.isolating(action.host):
                self._carry_out(action, marks)

    def _is_out(self, host: str, snapshot: FleetSnapshot) -> bool:
        service = snapshot.services[host]
        return service.disabled or service.forced_down or self._monitor.silent(host)

    def _carry_out(self, action: Action, marks: Marks) -> None:
        step, host, why = action
        mark = marks.parking.get(host, Parking())
        write = functools.partial(self._write, host, marks, why)
        if step is Step.CALL_OFF:
            self._return(host, marks, why)
        elif step is Step.WAKE:
            self._follow(host, CycleAction(CycleStep.WAKE, why), marks)
        elif step is Step.GIVE_UP:
            # A successor may not have switched it on yet.
            if self._jobs.state(host, mark.since, CycleStep.SWITCH_ON).done:
                self._follow(host, CycleAction(CycleStep.GIVE_UP, why), marks)
        elif step is Step.EMPTY and not _parks_no_more(marks):
            change = Parking, host, _enter(mark, ParkingStage.EMPTYING)
            write("start", "to park host {}", change, *_hold(host))
        elif step is Step.SHUT_DOWN:
            settled = marks.read_at - mark.since >= SETTLE_TIME
            if settled and self.observer.is_empty(host):
                new = _enter(mark, ParkingStage.SHUTTING_DOWN)
                write("shut", "down host {}", (Parking, host, new.with_cycle()))


def _parks_no_more(marks: Marks) -> bool:
    """Return whether a roll needs the room, or a host is lost in its shutdown."""
    rolls = {each.roll for each in marks.maintenance.values()} - {"", OWNER}
    stuck = (e.overdue and not e.stage.off for e in marks.parking.values())
    return bool(rolls) or any(stuck)


def _enter(mark: Parking, stage: ParkingStage) -> Parking:
    now = round(clock.now(), 1)
    return dataclasses.replace(mark, stage=stage, since=now, overdue=False)


def _hold(host: str) -> list[_Change]:
    now = round(clock.now(), 1)
    mark = Maintenance(now, OWNER, renewed=now, roll=OWNER)
    return [(Maintenance, host, mark), (MaintenanceEnd, host, None)]


def _holder(mark: Maintenance | None) -> Holder:
    if not mark:
        return Holder.NOBODY
    return Holder.PARKING if mark.roll == OWNER else Holder.OPERATOR


def _of_host(marks: Marks, host: str) -> object:
    kinds = marks.parking, marks.parking_orders, marks.maintenance, marks.records
    return [each.get(host) for each in kinds], marks.paused(host)


def _relevant(marks: Marks) -> object:
    parked = marks.parking, marks.parking_orders, marks.wanted
    return *parked, marks.maintenance, marks.pauses, marks.records
