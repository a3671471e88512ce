"""Carries out the drain's plan, and learns how each step ended."""

import dataclasses
import functools
import random
import time
from collections.abc import Callable

from nova_uniserver.cloud.board import Board
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.cloud.records import FAILED
from nova_uniserver.compute.groups import AffinityGroups
from nova_uniserver.compute.lull import Lull
from nova_uniserver.compute.servers import Outcome, Servers, Survey
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy import drain as policy
from nova_uniserver.policy import refusals
from nova_uniserver.policy.drain import Action, DrainSettings, Server, Step, Tries
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# Seconds between two looks while a server is on its way.
WATCH_INTERVAL = 1.0
REPLAN_INTERVAL = 0.2

_DONE = {
    Action.LIVE_MIGRATE: (Kind.MIGRATING, "live-migrates"),
    Action.COLD_MIGRATE: (Kind.MIGRATING, "cold-migrates"),
    Action.ABORT: (Kind.INTERRUPTED, "aborts the migration of"),
    Action.FORCE_COMPLETE: (Kind.INTERRUPTED, "forces the migration of"),
    Action.GIVE_UP: (Kind.INTERRUPTED, "gives up the migration of"),
    Action.RESET: (Kind.RESET, "resets the state of"),
    Action.DELETE: (Kind.DELETED, "deletes"),
}


@dataclasses.dataclass
class Drain:
    host: str
    #: The state, and whether that is only a drill.
    state: Callable[[], tuple[State, bool]]
    servers: Servers
    api: ComputeApi
    fleet: Fleet
    settings: DrainSettings
    dry_run: bool
    #: Takes a server and its migration. False if that has begun after all.
    give_up: Callable[[str, int], bool]
    await_publication: Callable[[], bool]

    def __post_init__(self) -> None:
        self._tries: dict[str, Tries] = {}
        #: The servers whose migration we await, as they were when it began.
        self._awaited: dict[str, Server] = {}
        self._said: dict[str, set[tuple[Kind, str]]] = {}
        self._lull = Lull()
        self._groups = AffinityGroups(self.servers, self.api, dry_run=self.dry_run)
        #: Members of an affinity group have yet to follow the others.
        self._following = False
        # A predecessor may have left a migration unfinished.
        self._unfinished = True

    def run(self) -> float | None:
        """One round. Returns the seconds until the next, or None when idle."""
        state, drilling = self.state()
        if state is State.RELIABLE and not (self._unfinished or self._following):
            self._tries.clear()
            self._said.clear()
            return None
        with self._lull.reading():
            survey = self._groups.mark(self.servers.survey(), state)
            self._take_stock(survey, time.time())
        if not self.dry_run:
            for server in survey.unconfirmed:
                self._confirm(server)
        # A long round must not act on a verdict that no longer holds.
        taken = [
            self._take(step)
            for step in self._plan(state, drilling, survey)
            if self.state() == (state, drilling)
        ]
        self._unfinished = bool(self._awaited or survey.leaving or survey.unconfirmed)
        self._following = any(server.follows for server in survey.servers)
        # A step that came to nothing has kept the next server waiting.
        return self._interval(survey) if all(taken) else REPLAN_INTERVAL

    def _plan(self, state: State, drilling: bool, survey: Survey) -> list[Step]:
        settings = self.settings
        if drilling:
            settings = dataclasses.replace(settings, delete_when_unavailable=False)
        if self.dry_run:
            # Nobody leaves, so a server would await its turn forever.
            settings = dataclasses.replace(settings, max_concurrent=len(survey.servers))

        plan = functools.partial(
            policy.plan,
            state,
            survey.servers,
            self._tries,
            time.time(),
            settings,
            lull=bool(self._lull.left()),
        )

        # Placement is asked only about what a plan depends on.
        actions = {step.action for step in plan()}
        paused = actions & policy.DEPARTURES and self._paused()
        # Our count of the fleet and the scheduler's should include this host.
        if not self.await_publication():
            return []
        if paused:
            return list(plan(paused=True))
        trouble = (
            Action.DELETE in actions and self.fleet.in_trouble(fresh=True) is not False
        )
        moves = not self.dry_run and (trouble or actions & policy.MIGRATIONS)
        census = self.fleet.census() if moves else None
        nowhere = census is not None and 0 < census.hosts == census.not_reliable
        return list(plan(fleet_in_trouble=trouble, nowhere_to_go=nowhere))

    def _paused(self) -> bool:
        # A dry run needs no credentials that work.
        return not self.dry_run and Board(self.api).read().paused(self.host)

    def _interval(self, survey: Survey) -> float:
        now = time.time()
        pause = self.settings.retry_interval
        if self._unfinished or any(server.move for server in survey.servers):
            pause = min(pause, WATCH_INTERVAL)
        waits = [each.not_before - now for each in self._tries.values()]
        return min([pause, *(wait for wait in (*waits, self._lull.left()) if wait > 0)])

    def _take_stock(self, survey: Survey, now: float) -> None:
        here = {server.id: server for server in survey.servers}
        for server in here.values():
            tries = self._tries.get(server.id, Tries())
            busy_since = (tries.busy_since or now) if server.task else None
            self._tries[server.id] = dataclasses.replace(tries, busy_since=busy_since)
            if server.move and server.move.stage is policy.Stage.SCHEDULING:
                self._note(server, scheduled=now)
            if server.move and server.move.ours:
                self._awaited.setdefault(server.id, server)
        for server in list(self._awaited.values()):
            if server.id not in here:
                self._left(server)
            elif not (here[server.id].task or here[server.id].move):
                self._stayed(here[server.id], now)
        for memory in (self._tries, self._said):
            for gone in memory.keys() - here.keys():
                del memory[gone]

    def _left(self, server: Server) -> None:
        outcome = self.servers.last_outcome(server.id)
        del self._awaited[server.id]
        if outcome and outcome.destination and outcome.status not in FAILED:
            label = events.server_label(server.name, server.id)
            self._emit(
                Kind.MIGRATED,
                server.id,
                f"has moved {label} to {outcome.destination}, to get it out of danger",
            )

    def _stayed(self, server: Server, now: float) -> None:
        outcome = self.servers.last_outcome(server.id)
        del self._awaited[server.id]
        self._failed(server, self._why(server, outcome), now)
        if outcome and outcome.destination:
            tries = self._tries[server.id]
            self._note(server, setbacks=tries.setbacks + 1)

    def _reclaim(self, server: Server) -> None:
        if self.servers.reclaim(server.id):
            label = events.server_label(server.name, server.id)
            why = "Nova left it with a failed migration"
            self._emit(
                Kind.REPAIRED, server.id, f"gives {label} its allocation, because {why}"
            )

    def _why(self, server: Server, outcome: Outcome | None) -> str:
        if outcome is None:
            return "Nova dropped its migration"
        if server.spoiled:
            return "a part of the control plane failed or did not answer"
        if outcome.destination is None:
            rule = self.servers.refusal(server.id, outcome.started)
            rule = rule or f"{refusals.NO_ROOM} for it and passes Nova's checks"
            return rule.replace(refusals.NO_ROOM, "no Reliable host has room")
        if outcome.id == self._tries[server.id].interrupted:
            return f"its migration to {outcome.destination} missed the deadline"
        return f"its migration to {outcome.destination} failed"

    def _failed(self, server: Server, why: str, now: float) -> None:
        self._tries[server.id] = policy.failed(
            self._tries[server.id], why, now, random.random(), self.settings
        )

    def _note(self, server: Server, **changes: object) -> None:
        tries = self._tries[server.id]
        self._tries[server.id] = dataclasses.replace(tries, **changes)  # type: ignore[arg-type]

    def _take(self, step: Step) -> bool:
        """False if the step came to nothing, and the plan should be made again."""
        server = step.server
        label = events.server_label(server.name, server.id)
        because = f"{label}, because {step.reason}"
        if step.action is Action.WAIT:
            self._say_once(Kind.WAITING, server.id, f"waits to move {because}")
        elif step.action is Action.STRAND and self.dry_run:
            self._say_once(Kind.DRY_RUN, server.id, f"could not rescue {because}")
        elif step.action is Action.STRAND:
            self._say_once(Kind.STRANDED, server.id, f"cannot rescue {because}")
        elif self.dry_run:
            self._say_once(Kind.DRY_RUN, server.id, f"would {step.action} {because}")
        else:
            return self._act(step, label)
        return True

    def _act(self, step: Step, label: str) -> bool:
        server = step.server
        if server.move and step.action is Action.GIVE_UP:
            return self.give_up(server.id, server.move.id) and self._report(step, label)
        migrates = step.action in policy.MIGRATIONS
        try:
            with self._lull.reading():
                ready = bool(server.move) or self.servers.undisturbed(server)
                if ready and (migrates or step.action is Action.RESET):
                    self._reclaim(server)
        except Unreachable as error:
            return self._setback(step, label, str(error))
        if not ready or (migrates and self._lull.left()):
            return False
        try:
            self._request(step)
        except Refused as error:
            return self._setback(
                step, label, f"Nova refused to {step.action} it: {error}"
            )
        except Unreachable as error:
            # Access rules refuse a deletion in the way that an outage would.
            if step.action is not Action.DELETE:
                raise
            return self._setback(step, label, f"it cannot be deleted: {error}")
        return self._report(step, label)

    def _report(self, step: Step, label: str) -> bool:
        kind, verb = _DONE[step.action]
        self._emit(kind, step.server.id, f"{verb} {label}, because {step.reason}")
        return True

    def _setback(self, step: Step, label: str, why: str) -> bool:
        server = step.server
        self._failed(server, why, time.time())
        self._note(server, setbacks=self._tries[server.id].setbacks + 1)
        self._say_once(Kind.WAITING, server.id, f"waits to move {label}: {why}")
        # Only a migration held a slot that another server can use.
        return step.action not in policy.MIGRATIONS

    def _request(self, step: Step) -> None:
        server = step.server
        if server.move:
            interrupt = (
                self.api.abort_migration
                if step.action is Action.ABORT
                else self.api.force_migration
            )
            interrupt(server.id, server.move.id)
            self._note(server, interrupted=server.move.id)
        elif step.action is Action.RESET:
            self.api.reset_state(server.id)
        elif step.action is Action.DELETE:
            self.api.delete(server.id)
        else:
            live = step.action is Action.LIVE_MIGRATE
            (self.api.live_migrate if live else self.api.cold_migrate)(server.id)
            self._note(server, asked=time.time())
            self._awaited[server.id] = server

    def _confirm(self, server: str) -> None:
        try:
            self.api.confirm_migration(server)
        except Refused as error:
            # Nova marks the record finished a moment before the server is ready.
            events.LOG.debug("Cannot confirm the migration of %s: %s", server, error)
        else:
            self._emit(
                Kind.MIGRATED,
                server,
                f"confirms the cold migration of server {server}, as it has arrived",
            )

    def _say_once(self, kind: Kind, server: str, predicate: str) -> None:
        said = self._said.setdefault(server, set())
        if (kind, predicate) not in said:
            said.add((kind, predicate))
            self._emit(kind, server, predicate)

    def _emit(self, kind: Kind, server: str, predicate: str) -> None:
        events.emit(
            kind, f"Host {self.host} {predicate}", host=self.host, server=server
        )
