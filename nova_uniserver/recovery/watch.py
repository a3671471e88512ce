"""Decides for each silent host whether its fence begins, and tidies the marks."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping

from nova_uniserver.cloud.board import NAME, Board, Marks, Order, Record, Stage, Tally
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.policy import guards, heartbeats
from nova_uniserver.policy.guards import GuardSettings, Watched
from nova_uniserver.recovery.fence import Suspect, tally_name
from nova_uniserver.recovery.fences import Fences
from nova_uniserver.recovery.lookout import Lookout, Sight
from nova_uniserver.recovery.voice import WHO, Voice
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# Sound hosts that are asked too, to learn whether an unanswered probe means anything.
_WITNESSES = 3


@dataclasses.dataclass
class Watch:
    compute: ComputeApi
    board: Board
    lookout: Lookout
    fences: Fences
    voice: Voice
    settings: GuardSettings
    wake_evacuations: Callable[[], None]

    def __post_init__(self) -> None:
        self._silent: set[str] = set()
        self._troubled = False
        self._tidied: Marks | None = None
        self._unreadable: set[str] = set()
        self._records: Mapping[str, Record] = {}
        #: For hosts that are off limits, whether any server ran there.
        self._occupied: dict[str, bool] = {}
        #: When each order was first seen, with its host.
        self._orders: dict[tuple[str, Order], float] = {}

    def act(self, sight: Sight) -> None:
        self._report_trouble(sight)
        now, orders = time.monotonic(), sight.marks.orders.items()
        self._orders = {each: self._orders.get(each, now) for each in orders}
        suspects: list[Suspect] = []
        for host in sight.hosts.values():
            with self.voice.about(host.name):
                if host.quiet < self.settings.silence:
                    self._acquit(host.name, sight)
                elif suspect := self._suspect(host, sight, suspects):
                    suspects.append(suspect)
        self.fences.begin(suspects)
        self._silent.update(filter(self.lookout.silent, sight.hosts))
        records = sight.marks.records
        if records != self._records or any(map(self.lookout.beating, records)):
            self._records = records
            self.wake_evacuations()
        self._expire(sight)

    def more_expected(self) -> bool:
        """Whether another host is about to be fenced.

        Its servers belong in the same order, and Nova would still send others to it.
        """
        sight, silence = self.lookout.sight, self.settings.silence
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
        self, host: Watched, sight: Sight, others: list[Suspect]
    ) -> Suspect | None:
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
            self.voice.once(
                Kind.SILENT, f"suspects host {name}, because {why}", host=name
            )
        new = order and not self.fences.on_order(name, self._orders[name, order])
        if not self.fences.due(name, sight.taken, new_order=bool(new)):
            return None
        ordered = bool(
            order or (record and record.ordered and record.stage != Stage.RETURNING)
        )
        if why_not := guards.off_limits(host, ordered=ordered):
            self._leave_alone(name, why_not)
            return None
        if not (ordered or self._allowed(host, record, sight, others)):
            return None
        sound = (
            h
            for h in sight.hosts
            if self.lookout.beating(h) and not sight.hosts[h].down
        )
        witnesses = [] if ordered else list(itertools.islice(sound, _WITNESSES))
        return Suspect(
            service, host.event, host.quiet, record, order, ordered, witnesses
        )

    def _allowed(
        self, host: Watched, record: Record | None, sight: Sight, others: list[Suspect]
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
                self.voice.once(
                    Kind.WAITING, f"waits with host {name}, because {why}", host=name
                )
            return False
        if record and record.stage != Stage.RETURNING:
            return True
        tallies, since = sight.marks.tallies.values(), time.time() - guards.WINDOW
        recent = [tally.event for tally in tallies if tally.time > since]
        begun = [*self.fences.running(), *others]
        recent += [s.event for s in begun if s.service.host not in sight.marks.records]
        if why_not := guards.over_limit(host, recent, self.settings):
            self.voice.once(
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
            self.voice.once(Kind.UNFENCED, predicate, host=host)

    def _order(self, host: str, sight: Sight) -> Order | None:
        order = sight.marks.orders.get(host)
        if self.fences.since(host, sight.taken):
            return None
        if order and order.stamp != sight.services[host].stamp:
            self.voice.do(
                lambda: self.board.write((Order, host, None)),
                Kind.CANCELLED,
                "drop",
                f"the order to recover host {host}, as its service has changed since",
                host=host,
            )
            return None
        return order

    def _acquit(self, host: str, sight: Sight) -> None:
        self._order(host, sight)
        if not sight.pulses[host].changes:
            return
        self._cancel(host, sight, "its heartbeat is back")
        if host in self._silent and self.lookout.beating(host):
            self._silent.remove(host)
            self.lookout.responsive.discard(host)
            self._occupied.pop(host, None)
            self.fences.forget(host)
            self.voice.forget(host)
            events.emit(Kind.RECOVERED, f"Host {host} has a heartbeat again", host=host)

    def _cancel(self, host: str, sight: Sight, why: str) -> None:
        record = sight.marks.records.get(host)
        if (
            not record
            or record.stage != Stage.FENCING
            or self.fences.since(host, sight.taken)
        ):
            return
        # One that we forced down earlier still has to be released.
        kept = (
            dataclasses.replace(record, stage=Stage.RETURNING)
            if record.forced
            else None
        )
        self.voice.do(
            lambda: self.board.write(
                (Record, host, kept), (Tally, tally_name(host, record), None)
            ),
            Kind.CANCELLED,
            "cancel",
            f"the recovery of host {host}, because {why}",
            host=host,
        )

    def _report_trouble(self, sight: Sight) -> None:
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
                Kind.RECOVERED, f"{WHO} may fence again, as the fleet has settled"
            )

    def _expire(self, sight: Sight) -> None:
        marks, now = sight.marks, time.time()
        if marks is self._tidied:
            return
        self._tidied = marks
        for key in self._unreadable - set(marks.unreadable):
            self.voice.forget(key)
        self._unreadable = set(marks.unreadable)
        for key in marks.unreadable:
            predicate = f"cannot read {key}; unset it in aggregate {NAME}"
            self.voice.once(Kind.FAULT, predicate, topic=key)
        old: list[tuple[type, str, None]] = [
            (Tally, name, None)
            for name, tally in marks.tallies.items()
            if tally.time <= now - guards.WINDOW
        ]
        # A host of the same name that was registered anew.
        old += [
            (Record, host, None)
            for host, record in marks.records.items()
            if host in sight.services and sight.services[host].id != record.service
        ]
        if old:
            self.voice.quietly(lambda: self.board.write(*old))
        for rack in set(marks.racks.values()):
            if rack.quarantine and rack.quarantine.until <= now:
                self.voice.quietly(functools.partial(self.board.quarantine, rack, None))
