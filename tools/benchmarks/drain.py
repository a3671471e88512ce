"""How quickly a host drains, beside asking for the same migrations by hand."""

import datetime
import re
import time
from typing import Any

from tools.benchmarks import figures
from tools.labcloud import lab, population
from tools.labcloud.client import Client
from tools.labcloud.control import RECOVERY, Control
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.plan import LabError, Plan
from tools.labcloud.waiting import until

PRIORITIES = (3, 3, 3, 2, 2, 2)
_MIGRATE = {"os-migrateLive": {"host": None, "block_migration": "auto"}}


def run(rounds: int) -> dict[str, Any]:
    """How quickly a host drains, beside the same migrations asked for by hand."""
    with lab.running(Plan.new(2, fake=False)) as plan:
        pair, say = _Pair(plan), lab.progress()
        reactions, drains, at_once, in_turn = [], [], [], []
        # The first migrations in each direction load code and copy images.
        pair.by_hand(at_once=True)
        pair.by_hand(at_once=True)
        for number in range(rounds):
            reaction, whole = pair.drain()
            reactions.append(reaction)
            drains.append(whole)
            at_once.append(pair.by_hand(at_once=True))
            in_turn.append(pair.by_hand(at_once=False))
            say(f"{number + 1} of {rounds} rounds are done")
    return {
        "servers": len(PRIORITIES),
        "reactions_s": figures.spread(reactions),
        "drain_s": figures.spread(drains, 1),
        "by_hand_s": figures.spread(at_once, 1),
        "by_hand_in_turn_s": figures.spread(in_turn, 1),
        "reaction_s": figures.spread(reactions)["median"],
        "ratio": figures.ratio(drains, at_once),
        "ratio_in_turn": figures.ratio(drains, in_turn),
    }


class _Pair:
    """Two hosts, between which the servers go back and forth."""

    def __init__(self, plan: Plan) -> None:
        self._admin = admin = Client(plan)
        self._full, self._empty = (Host(plan, name) for name in plan.hosts)
        self._control = Control(plan)
        image, host = population.image_ids(admin)[0], self._full.name
        self._servers = [
            admin.await_idle(admin.boot(f"priority-{n}", image, host=host))["id"]
            for n in PRIORITIES
        ]

    def drain(self) -> tuple[float, float]:
        """From the poll's verdict until a request is accepted, and all have left."""
        host = self._full
        logs = [host.log(SERVICE), *map(self._control.log, RECOVERY)]
        starts = {log: len(log.read_text()) for log in logs}
        host.inject()

        def first(kind: str) -> float:
            return until(
                lambda: _first(
                    "".join(log.read_text()[at:] for log, at in starts.items()), kind
                ),
                f"the event {kind} about {host.name}",
            )

        # Before the API is polled, as by hand: that takes much of a small machine.
        seen, asked = first("state"), first("migrating")
        ended = self._await_empty()
        host.run(["nova-uniserver", "reset", f"--config-file={host.home}/nova.conf"])
        until(
            lambda: "CUSTOM_UNISERVER_RELIABLE" in self._admin.traits(host.name),
            f"{host.name} to be Reliable",
        )
        return asked - seen, ended - seen

    def by_hand(self, *, at_once: bool) -> float:
        began = time.time()
        for left, server in reversed(list(enumerate(reversed(self._servers)))):
            self._admin.call("compute", "POST", f"/servers/{server}/action", _MIGRATE)
            if not at_once:
                self._await_at_most(left)
        return self._await_empty() - began

    def _await_at_most(self, servers: int) -> None:
        def few() -> bool:
            time.sleep(0.25)
            return len(self._admin.servers_on(self._full.name)) <= servers

        until(few, f"servers to leave {self._full.name}", pause=0)

    def _await_empty(self) -> float:
        """Returns when the last one had left."""
        self._await_at_most(0)
        ended = time.time()

        def settled() -> bool:
            moves = self._admin.call("compute", "GET", "/os-migrations")["migrations"]
            return all(each["status"] == "completed" for each in moves)

        until(settled, "every migration to be completed", timeout=60)
        self._full, self._empty = self._empty, self._full
        if self._full.guests() != set(self._servers):
            raise LabError(f"not every guest runs on {self._full.name}")
        return ended


def _first(log: str, kind: str) -> float | None:
    found = re.search(rf"(?m)^(\S+ \S+) .* (EVENT|ALERT) {kind}: ", log)
    return datetime.datetime.fromisoformat(found[1]).timestamp() if found else None
