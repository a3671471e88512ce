"""Works on a roll until all hosts are done, or one has failed."""

import dataclasses
import math
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.cloud.marks.rolls import Aggregate, RollStore
from nova_uniserver.exception import BadInput, Conflict, Refused, Unreachable
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery import pace, roll
from nova_uniserver.policy.recovery.roll import HostFacts, ProgramState, Stage, Turn
from nova_uniserver.status import controls, maintenance, parking
from nova_uniserver.status.roll.lease import Lease
from nova_uniserver.status.roll.observation import Observer
from nova_uniserver.status.roll.pacing import Pacer, local_time
from nova_uniserver.status.roll.program import StateFolder

#: The least seconds between two rounds.
INTERVAL = 2.0
# In a large fleet, the pause is this many times as long as reading the hosts takes.
_REST = 3
_AFTER_EMPTYING = (Stage.RUNNING, Stage.REBOOTING, Stage.RETURNING)
# The longest name of an aggregate that a maintenance's reason has room for.
_LONGEST_NAME = 40


@dataclasses.dataclass(frozen=True)
class Request:
    aggregate: Aggregate
    #: The host's name is added as the last argument.
    program: Sequence[str]
    settings: roll.Settings
    deadline: float | None = None
    most_at_once: int | None = None
    skip: Collection[str] = ()
    restart: bool = False
    config_files: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class HostResult:
    host: str
    #: "done", "failed", "skipped", "waiting", or the stage in which it was left.
    result: str
    finished: float | None
    seconds: float | None
    reason: Reason | None


class Roll:
    def __init__(
        self, api: ComputeApi, request: Request, say: Callable[[str], None]
    ) -> None:
        self._api, self._request, self._say = api, request, say
        self._id, name = request.aggregate.uuid, request.aggregate.name
        self._names = sorted(request.aggregate.hosts.difference(request.skip))
        short = name.isascii() and len(name) <= _LONGEST_NAME
        self._label = f"roll of {name if short else self._id}"
        #: By this the roll knows its maintenances. A mark has no room for a whole UUID.
        self._owner = self._id[:8]
        self._store, self._folder = RollStore(api), StateFolder()
        self._lease = Lease(RollStore(api), request.aggregate, self._folder, say)
        self._seen = Observer(api, request.config_files)
        self._turns: dict[str, Turn] = {}
        self._failures: dict[str, Reason] = {}
        #: The hosts that an earlier run left unfinished. They finish before any begins.
        self._resumed: set[str] = set()
        #: Those of them that have been without this roll's maintenance ever since.
        self._unmarked: set[str] = set()
        #: Those whose maintenance this run has started.
        self._started: set[str] = set()
        #: By this process's clock, when each host began, and when its stage did.
        self._began: dict[str, float] = {}
        self._entered: dict[str, float] = {}
        #: When this run has asked for each parked host.
        self._woken: dict[str, float] = {}
        self._pacer = None
        if request.deadline:
            most = request.most_at_once or len(self._names)
            self._pacer = Pacer(request.deadline, most, self._seen, say)
        self._said: dict[str, str] = {}

    def run(self) -> None:
        with self._lease.held():
            self._load()
            answered = clock.monotonic()
            while True:
                pause = INTERVAL
                try:
                    began = clock.monotonic()
                    self._seen.refresh()
                    pause = max(pause, _REST * (clock.monotonic() - began))
                    if not self._round():
                        return
                    answered = clock.monotonic()
                    self._said.pop("outage", None)
                except (Conflict, Refused, Unreachable) as error:
                    waited = clock.monotonic() - answered
                    if not _may_pass(error) or waited > self._request.settings.timeout:
                        raise
                    self._tell("outage", f"trying again: {error}")
                time.sleep(pause)

    def results(self) -> list[HostResult]:
        found = []
        for host in sorted(self._request.aggregate.hosts):
            turn, failure = self._turns.get(host), self._failures.get(host)
            done = turn if turn and turn.stage is Stage.DONE else None
            result = turn.stage.value if turn else "waiting"
            if failure or (host not in self._names and not done):
                result = "failed" if failure else "skipped"
            finished, seconds = (done.time, done.seconds) if done else (None, None)
            found.append(HostResult(host, result, finished, seconds, failure))
        return found

    def _load(self) -> None:
        """Go on with the stored roll, or begin a new one."""
        request, self._turns = self._request, self._store.read().turns(self._id)
        last = max((turn.time for turn in self._turns.values()), default=0.0)
        if request.restart or (last and clock.now() - last > roll.ABANDONED):
            self._forget()
        elif last:
            self._say(
                f"resuming the roll that last made progress at {local_time(last)}: "
                f"{len(self._in(Stage.DONE))} of {len(self._names)} hosts are done"
            )
        self._seen.refresh()
        for host in self._waiting():
            if self._is_ours(host):
                self._save(host, Turn(Stage.EMPTYING))
            elif obstacle := self._obstacle(host):
                self._say(f"{host}: left until the end, because {obstacle}")
        self._resumed = set(self._under_way())
        self._unmarked = {host for host in self._resumed if not self._is_ours(host)}
        self._began = dict.fromkeys(self._resumed, clock.monotonic())
        self._entered = dict(self._began)
        if request.deadline:
            self._say(f"the deadline is {local_time(request.deadline)}")

    def _forget(self) -> None:
        """Let all hosts begin again, but those whose program may still run."""
        for host in self._in(Stage.RUNNING):
            if self._folder.state(self._turns[host].run)[0] is ProgramState.RUNNING:
                raise BadInput(f"the last roll's program still runs for {host}")
        kept = self._unfinished_programs()
        self._store.write_turns(self._id, dict.fromkeys(self._turns.keys() - kept))
        self._turns = {host: self._turns[host] for host in kept}

    def _unfinished_programs(self) -> set[str]:
        """Return the hosts whose program runs, or may run on another machine."""
        states = ProgramState.RUNNING, ProgramState.UNKNOWN
        return {
            host
            for host, turn in self._turns.items()
            if turn.stage is Stage.RUNNING and self._folder.state(turn.run)[0] in states
        }

    def _round(self) -> bool:
        """Take each step that is due, and return whether there is more to do."""
        occupants = self._seen.occupants(self._started & {*self._in(Stage.EMPTYING)})
        self._lease.check()
        for host in self._in(Stage.DONE):
            trouble = self._seen.trouble(host)
            if self._is_ours(host) and not trouble:
                maintenance.end(self._api, [host], roll=self._owner)
            elif trouble and (self._is_ours(host) or self._is_recent(host)):
                self._fail(host, Reason("roll_host_down", f"{trouble} after its turn"))
        # A failure among the later stages must keep the next program from starting.
        before = self._in(Stage.DONE)
        for host in self._in(*_AFTER_EMPTYING):
            rebooted = self._turns[host].stage is Stage.RETURNING
            self._advance(host, "" if rebooted else self._seen.arrivals(host))
        for host in self._in(Stage.EMPTYING):
            if self._failures:
                break
            if host not in self._started:
                self._start_maintenance(host)
            elif host in occupants:
                self._advance_emptying(host, *occupants[host])
        if self._in(Stage.DONE) != before:
            # The next round ends their maintenance, before another host needs the room.
            return True
        if not self._failures:
            self._begin_hosts()
        if self._failures:
            for host in filter(self._is_untouched, self._in(Stage.EMPTYING)):
                self._withdraw(host)
            busy = self._in(*_AFTER_EMPTYING)
            return any(host not in self._failures for host in busy)
        if self._under_way() or self._waiting():
            return True
        # This is the last write, since a run after it begins a new roll.
        over = self._turns.keys() - self._unfinished_programs()
        self._store.finish(self._id, over, self._lease.name)
        return False

    def _advance_emptying(self, host: str, occupied: str, stuck: bool) -> None:
        out = len(self._under_way())
        if stuck and out > 1 and self._is_untouched(host):
            # The scheduler knows rules that the plan does not, and has the last word.
            if self._pacer:
                self._pacer.most = out - 1
            self._say(f"{host}: put off, because with {out} hosts out {occupied}")
            self._withdraw(host)
        else:
            self._advance(host, occupied, stuck)

    def _advance(self, host: str, occupied: str = "", stuck: bool = False) -> None:
        if host in self._failures:
            return
        turn = self._turns[host]
        if turn.stage is not Stage.EMPTYING and self._seen.is_down(host):
            turn = self._save(host, dataclasses.replace(turn, seen_down=True))
        now, facts = clock.now(), self._facts(host, occupied, stuck)
        step = roll.next_step(turn, facts, now, self._request.settings)
        if step.reason and step.failed:
            self._save(host, dataclasses.replace(turn, stage=step.stage))
            self._fail(host, step.reason)
        elif step.reason:
            self._tell(host, f"{host}: {step.stage.value}: {step.reason}")
        elif step.stage is Stage.RUNNING:
            self._run_program(host, facts)
        elif step.stage is Stage.DONE:
            took = round(clock.monotonic() - self._began[host], 1)
            seconds = None if host in self._resumed else took
            self._save(host, Turn(Stage.DONE, round(now, 1), seconds=seconds))
            self._say(
                f"{host}: done, {len(self._in(Stage.DONE))} of {len(self._names)}"
            )
        else:
            self._save(host, dataclasses.replace(turn, stage=step.stage))
        if turn.stage is Stage.RUNNING and step.stage is not Stage.RUNNING:
            self._folder.remove(turn.run)

    def _facts(self, host: str, occupied: str, stuck: bool) -> HostFacts:
        seen, turn = self._seen, self._turns[host]
        facts = HostFacts(
            seen.health(host),
            seen.diagnosis(host),
            seen.trouble(host),
            seen.marks.paused(host),
            occupied,
            stuck,
            self._is_ours(host),
            host in self._unmarked,
            seen.heartbeats[host],
            waited=clock.monotonic() - self._entered[host],
        )
        if turn.stage is Stage.RUNNING:
            state, status = self._folder.state(turn.run)
            ended = state is not ProgramState.RUNNING
            for line in self._folder.new_output(turn.run, ended=ended):
                self._say(f"{host}| {line}")
            own = self._folder.has_started(turn.run)
            return dataclasses.replace(
                facts, program=state, exit_status=status, own_program=own
            )
        unproven = not (turn.before.boot_id and facts.health.boot_id)
        if (
            turn.stage is Stage.REBOOTING
            and unproven
            and self._request.settings.reboots
        ):
            # A host that is going down would let the call time out.
            uptime = seen.uptime(host) if facts.heartbeats else math.inf
            return dataclasses.replace(facts, uptime=uptime)
        return facts

    def _run_program(self, host: str, facts: HostFacts) -> None:
        run, emptying = uuid.uuid4().hex[:12], self._turns[host]
        with self._folder.lock(run) as lock:
            turn = Turn(Stage.RUNNING, round(clock.now(), 1), run, facts.health)
            self._save(host, turn)
            self._lease.check()
            # From now on no operator can take over. One may have just done so, and an
            # owner may have restored or unshelved a server, which no scheduler sees.
            mark = MarkStore(self._api).read().maintenance.get(host)
            if not (mark and mark.roll == self._owner) or self._seen.arrivals(host):
                self._save(host, emptying)
                self._folder.remove(run)
                return
            self._folder.start(run, lock, [*self._request.program, host])
        self._say(f"{host}: empty; the program's log is {self._folder.log(run)}")

    def _begin_hosts(self) -> None:
        out, waiting = self._under_way(), self._waiting()
        ready = [host for host in waiting if not self._obstacle(host)]
        if not ready and self._awaits_wake(waiting):
            return
        if not out and not ready:
            for host in waiting:
                self._fail(host, Reason("roll_not_ready", self._obstacle(host)))
            return
        at_once = self._at_once(out, ready)
        if not self._resumed.intersection(out):
            for host in ready[: max(at_once - len(out), 0)]:
                self._save(host, Turn(Stage.EMPTYING))
                self._began[host] = clock.monotonic()
                self._start_maintenance(host)

    def _awaits_wake(self, waiting: list[str]) -> bool:
        """Have the next parked host woken, and return whether it may still come."""
        seen, timeout = self._seen.hosts, self._request.settings.timeout
        parked = [
            host
            for host in waiting
            if host in seen
            and seen[host].held_by_parking
            and not (seen[host].paused_until or seen[host].service.disabled_by_operator)
        ]
        for host in parked:
            if host not in self._woken:
                seconds = min(max(timeout, 60), controls.LONGEST)
                parking.wake(self._api, [host], seconds, keep_spares=True)
                self._woken[host] = clock.monotonic()
                self._say(f"{host}: it is parked, and is woken for its turn")
            if clock.monotonic() - self._woken[host] < timeout:
                return True
        return False

    def _at_once(self, out: list[str], ready: list[str]) -> int:
        if not self._pacer:
            return 1
        done = sorted(self._turns.values(), key=lambda turn: turn.time)
        work = pace.Workload(
            len(ready),
            [clock.monotonic() - self._began[host] for host in out],
            [turn.seconds for turn in done if turn.seconds is not None],
        )
        return self._pacer.at_once(out, ready, work)

    def _start_maintenance(self, host: str) -> None:
        maintenance.start(self._api, [host], self._label, roll=self._owner)
        self._started.add(host)
        self._unmarked.discard(host)

    def _withdraw(self, host: str) -> None:
        """Put a host back into service, to wait for another turn."""
        if self._is_ours(host):
            maintenance.end(self._api, [host], roll=self._owner)
        self._store.write_turns(self._id, {host: None})
        del self._turns[host], self._began[host]
        self._started.discard(host)
        self._resumed.discard(host)

    def _is_untouched(self, host: str) -> bool:
        """Return whether the host works, and the program has never run on it."""
        failed = host in self._failures or self._seen.trouble(host)
        return not (failed or self._turns[host].run)

    def _obstacle(self, host: str) -> str:
        marks = self._seen.marks
        if host in self._seen.hosts and self._seen.hosts[host].held_by_parking:
            return "it is parked, and has not woken"
        if host in marks.maintenance and not self._is_ours(host):
            return "somebody else has put it into maintenance"
        return self._seen.trouble(host) or (
            "it is paused" if marks.paused(host) else ""
        )

    def _is_ours(self, host: str) -> bool:
        mark = self._seen.marks.maintenance.get(host)
        return mark is not None and mark.roll == self._owner

    def _is_recent(self, host: str) -> bool:
        """Return whether this run has worked on the host, and nobody else has since."""
        return host in self._began and host not in self._seen.marks.maintenance

    def _in(self, *stages: Stage) -> list[str]:
        turns = self._turns
        return [h for h in self._names if h in turns and turns[h].stage in stages]

    def _under_way(self) -> list[str]:
        return self._in(Stage.EMPTYING, *_AFTER_EMPTYING)

    def _waiting(self) -> list[str]:
        return [host for host in self._names if host not in self._turns]

    def _save(self, host: str, turn: Turn) -> Turn:
        if turn != (old := self._turns.get(host)):
            self._store.write_turns(self._id, {host: turn})
            self._turns[host] = turn
        if not old or old.stage is not turn.stage:
            self._entered[host], self._seen.heartbeats[host] = clock.monotonic(), 0
        return turn

    def _fail(self, host: str, reason: Reason) -> None:
        if host not in self._failures:
            self._failures[host] = reason
            self._say(f"{host}: the roll stops, because {reason}")

    def _tell(self, topic: str, text: str) -> None:
        """Say the text, unless it is the last on this topic."""
        if self._said.get(topic) != text:
            self._said[topic] = text
            self._say(text)


def _may_pass(error: Exception) -> bool:
    server_error = HTTPStatus.INTERNAL_SERVER_ERROR
    return not isinstance(error, Refused) or error.status >= server_error
