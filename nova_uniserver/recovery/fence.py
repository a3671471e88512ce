"""One host's way from a suspicion to being off and forced down.

Each step is marked before it is taken, and does no harm when a successor repeats it.
"""

import dataclasses
import time
from collections.abc import Sequence

from nova_uniserver.cloud.board import Board, Marks, Order, Rack, Record, Stage, Tally
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.service import Service
from nova_uniserver.conf.fencing import FencingSettings
from nova_uniserver.exception import Refused
from nova_uniserver.policy import guards
from nova_uniserver.recovery import agents, probe
from nova_uniserver.recovery.absence import Absence
from nova_uniserver.recovery.devices import Device, Devices
from nova_uniserver.recovery.lookout import Lookout
from nova_uniserver.recovery.voice import Voice
from nova_uniserver.reporting.events import Kind


@dataclasses.dataclass(frozen=True)
class Suspect:
    service: Service
    #: Its rack, or itself.
    event: str
    record: Record | None
    #: One that has not been taken up yet.
    order: Order | None
    #: By that order or an earlier one.
    ordered: bool
    witnesses: Sequence[str]


class _CalledOff(Exception):
    """What the fence rested on no longer holds. The next look will tell more."""


@dataclasses.dataclass(frozen=True)
class Fence:
    compute: ComputeApi
    board: Board
    lookout: Lookout
    devices: Devices
    absence: Absence
    voice: Voice
    settings: FencingSettings

    def run(self, suspect: Suspect) -> None:
        host, order = suspect.service.host, suspect.order
        vouched = bool(order and order.confirm_off)
        if why_not := self._objection(suspect, vouched):
            self.voice.once(
                Kind.UNFENCED,
                f"does not fence host {host}, because {why_not}",
                host=host,
            )
            if order:
                self.voice.quietly(lambda: self.board.write((Order, host, None)))
        elif self.voice.dry_run:
            self.voice.once(
                Kind.DRY_RUN,
                f"would fence host {host}, and then evacuate it",
                host=host,
            )
        else:
            try:
                self._carry_out(suspect, vouched)
            except _CalledOff:
                return

    def _objection(self, suspect: Suspect, vouched: bool) -> str | None:
        host = suspect.service.host
        if not (vouched or self.devices.of(host)):
            return (
                "it has no fence device; once you know that it is off, run: "
                f"nova-uniserver host recover {host} --confirm-off"
            )
        if not self.settings.probe_command:
            return None
        answers, *witnesses = probe.answers([host, *suspect.witnesses], self.settings)
        return guards.second_opinion(answers, witnesses)

    def _carry_out(self, suspect: Suspect, vouched: bool) -> None:
        host = suspect.service.host
        if vouched:
            service, marks = self._recheck(suspect, fencing=False)
            self._force_down(service, self._record(suspect), marks, None)
            self.voice.quietly(lambda: self.board.write((Order, host, None)))
            return
        record, causes = suspect.record, []
        for device in self.devices.of(host):
            if not record or record.stage != Stage.FENCING or suspect.order:
                record = self._mark(suspect)
                suspect = dataclasses.replace(suspect, order=None)
            service, marks = self._recheck(suspect)
            try:
                agents.switch_off(device, self.settings.agent_timeout)
            except agents.Failed as cause:
                causes.append(f"{device.label}: {cause}")
            else:
                self._force_down(service, record, marks, device)
                return
        predicate = f"cannot fence host {host}, and moves none of its servers"
        self.voice.once(
            Kind.FENCE_FAILED, f"{predicate}: {'; '.join(causes)}", host=host
        )

    def _record(self, suspect: Suspect) -> Record:
        record = suspect.record or Record(suspect.service.id, round(time.time(), 1))
        return dataclasses.replace(record, stage=Stage.FENCING, ordered=suspect.ordered)

    def _mark(self, suspect: Suspect) -> Record:
        host, record = suspect.service.host, self._record(suspect)
        self.voice.verify()
        self.board.write(
            (Record, host, record),
            (
                Tally,
                tally_name(host, record),
                Tally(round(time.time()), suspect.event),
            ),
            *([(Order, host, None)] if suspect.order else []),
        )
        return record

    def _recheck(
        self, suspect: Suspect, *, fencing: bool = True
    ) -> tuple[Service, Marks]:
        """Probes and devices take long. Any edit or heartbeat moves the stamp."""
        host, sight = suspect.service.host, self.lookout.sight
        marks = self.board.read()
        found = (
            each for each in self.compute.services() if each.id == suspect.service.id
        )
        service = next(found, None)
        if not service or service.stamp != suspect.service.stamp or marks.paused(host):
            raise _CalledOff
        if fencing and (
            service.disabled or (not suspect.ordered and sight and sight.unsettled)
        ):
            raise _CalledOff
        self.voice.verify()
        return service, marks

    def _force_down(
        self, service: Service, record: Record, marks: Marks, device: Device | None
    ) -> None:
        host, rack = service.host, marks.racks.get(service.host)
        self.absence.confirmed(host)
        record = dataclasses.replace(
            record,
            stage=Stage.OFF,
            vouched=not (device and device.switches_power),
            forced=record.forced or not service.forced_down,
        )
        self.voice.once(
            Kind.FENCED,
            f"forces host {host} down, because it is silent and {_proof(device)}",
            host=host,
        )
        if rack and self.settings.quarantine_time:
            self._quarantine(rack, host)
        self.voice.verify()
        self.board.write((Record, host, record))
        if not service.forced_down:
            self.voice.verify()
            self.compute.force_down(service.id, True)

    def _quarantine(self, rack: Rack, host: str) -> None:
        """It comes before the evacuations, and must not stand in their way."""
        seconds, name = self.settings.quarantine_time, f"rack {rack.name!r}"
        try:
            self.voice.do(
                lambda: self.board.quarantine(rack, round(time.time() + seconds, 1)),
                Kind.QUARANTINED,
                "quarantine",
                f"{name} for {seconds:g} s, because host {host} has died in it",
                host=host,
            )
        except Refused as error:
            self.voice.once(Kind.FAULT, f"cannot quarantine {name}: {error}", host=host)


def _proof(device: Device | None) -> str:
    if device and not device.switches_power:
        return "it is writing a crash dump"
    return f"{device.label if device else 'an operator'} confirms that it is off"


def tally_name(host: str, record: Record) -> str:
    return f"{host}:{record.since:.0f}"
