"""Answers the commands that an operator runs on a host."""

import dataclasses
from typing import Any

from nova_uniserver.compute.admin_socket import Message
from nova_uniserver.compute.agent import HostAgent
from nova_uniserver.compute.guests.occupants import Occupants
from nova_uniserver.compute.health import explanation
from nova_uniserver.compute.settings import HostSettings
from nova_uniserver.compute.shutdown import Shutdown
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.lifecycle import State


@dataclasses.dataclass(frozen=True)
class AdminCommands:
    host: str
    agent: HostAgent
    settings: HostSettings
    shutdown: Shutdown
    occupants: Occupants

    def answer(self, request: Message) -> Message:
        """Carry out a command, and return how things stand after it."""
        match request:
            case {"command": "explain"}:
                pass
            case {"command": "reset"}:
                self.agent.reset()
            case {"command": "drill", "state": str(state), "seconds": float(seconds)}:
                self.agent.drill(State(state), seconds)
            case {"command": "end drill"}:
                self.agent.drill(State.RELIABLE, 0)
            case {"command": "shut down"}:
                self.shutdown.run()
            case {"command": "extend", "seconds": float(seconds)}:
                if not request.get("regardless"):
                    self._require_low_priority()
                self.agent.lease_margins(seconds)
            case {"command": "nominal"}:
                self.agent.lease_margins(0)
            case _:
                raise BadInput("the service does not know this command; restart it")
        return self._explain()

    def _require_low_priority(self) -> None:
        """Refuse extended margins, and leave them, if a server must not have them."""
        renewal = self.settings.margin_controller.leased
        try:
            self.occupants.require_low_priority(renewal=renewal)
        except BadInput:
            if renewal:
                self.agent.lease_margins(0)
            raise

    def _explain(self) -> dict[str, Any]:
        summary, monitor = self.agent.summary(), self.agent.monitor
        health, rules = monitor.health, self.settings.health
        serving = health.probation_ends > monitor.now
        result = monitor.result
        return {
            "host": self.host,
            "state": summary.status.state,
            "since": summary.since,
            "reason": summary.reason,
            "part": summary.part,
            "drill_ends": summary.drill_ends,
            "real_state": health.state,
            "probation_ends": health.probation_ends if serving else None,
            "margins": summary.status.margins,
            **self.settings.margin_controller.explain(),
            "dry_run": summary.status.dry_run,
            "blind": summary.status.blind,
            "storage": summary.status.storage,
            "lost_stores": [f"{s.name}: {s.cause}" for s in summary.storage.lost],
            "guests_on_lost_stores": summary.storage.guests
            if summary.storage.lost
            else None,
            "unwatched": dict(result.unwatched) if result else {},
            "source_faults": list(result.faults) if result else [],
            "conditions": explanation.conditions(result.conditions if result else ()),
            "predictor": self.settings.predictor,
            "unreliable_threshold": rules.unreliable_threshold,
            "unavailable_threshold": rules.unavailable_threshold,
            "bin_width": rules.bin_width,
            **explanation.pages(health, self.settings.page_retirer),
            "faulty_cells": explanation.cells_by_part(health),
            "suspect_parts": explanation.suspect_parts(health),
            "components": explanation.components(health, monitor.now, rules),
        }
