"""Lets one command at a time roll a host.

A command writes its mark and then reads, so of two rivals at least the later one sees
the other. No clocks are compared: a mark is stale once it has been seen not to change.
"""

import contextlib
import dataclasses
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from nova_uniserver import clock
from nova_uniserver.cloud.marks.rolls import Aggregate, Rolls, RollStore, Runner
from nova_uniserver.exception import BadInput, Conflict, Refused, Unreachable
from nova_uniserver.policy.recovery.roll import ProgramState
from nova_uniserver.status.roll.program import StateFolder

#: The seconds between two renewals, and those without one after which a mark is stale.
RENEWAL, LIFETIME = 10.0, 60.0


class Lease:
    def __init__(
        self,
        store: RollStore,
        aggregate: Aggregate,
        folder: StateFolder,
        say: Callable[[str], None],
    ) -> None:
        self._store, self._aggregate = store, aggregate
        self._folder, self._say = folder, say
        self.name = uuid.uuid4().hex
        self._runner = Runner(aggregate.uuid, socket.gethostname())

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold the lease, or raise BadInput if another command does."""
        done = threading.Event()
        renewals = threading.Thread(target=self._renew, args=[done], daemon=True)
        with self._folder.lock(self.name):
            try:
                self._take()
                renewals.start()
                yield
            finally:
                done.set()
                if renewals.is_alive():
                    renewals.join()
                with contextlib.suppress(Refused, Unreachable):
                    if self.name in self._store.read().runners():
                        self._store.write_runner(self.name, None)
                    self._folder.remove(self.name)

    def check(self) -> None:
        """Raise BadInput if the lease is lost, and Conflict while it is contested."""
        rolls = self._store.read()
        if self.name not in rolls.runners():
            raise BadInput("another roll has taken over, since this one was silent")
        if self._rivals(rolls):
            raise Conflict("another roll wants the same hosts")

    def _take(self) -> None:
        while True:
            self._remove_stale_rivals()
            self._store.write_runner(self.name, self._runner)
            if not self._rivals(self._store.read()):
                return
            self._store.write_runner(self.name, None)
            time.sleep(random.uniform(0, RENEWAL / 5))

    def _remove_stale_rivals(self) -> None:
        """Raise BadInput if a rival lives, as its lock or its renewals show."""
        since, rivals = clock.monotonic(), self._rivals(self._store.read())
        for name, rival in rivals.items():
            state, _ = self._folder.state(name)
            lives = state is ProgramState.RUNNING
            if state is ProgramState.UNKNOWN:
                self._say(f"checking whether the roll on {rival.machine} still runs")
                lives = self._store.read().runners().get(name) != rival
                while not lives and clock.monotonic() - since <= LIFETIME:
                    time.sleep(RENEWAL / 5)
                    lives = self._store.read().runners().get(name) != rival
            if lives:
                raise BadInput(
                    f"a roll on {rival.machine} works on the same hosts; let it "
                    "finish, or stop it"
                )
            self._store.write_runner(name, None)
            self._folder.remove(name)

    def _rivals(self, rolls: Rolls) -> dict[str, Runner]:
        own = self._aggregate
        shared = {own.uuid} | {a.uuid for a in rolls.aggregates if a.hosts & own.hosts}
        return {
            name: each
            for name, each in rolls.runners().items()
            if name != self.name and each.aggregate in shared
        }

    def _renew(self, done: threading.Event) -> None:
        while not done.wait(RENEWAL):
            with contextlib.suppress(Refused, Unreachable):
                if mark := self._store.read().runners().get(self.name):
                    renewed = dataclasses.replace(mark, renewals=mark.renewals + 1)
                    self._store.write_runner(self.name, renewed)
