"""The demonstration: one host starts to fail in a tight cloud, and another dies."""

import dataclasses
import datetime
import functools
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nova_uniserver import clock
from nova_uniserver.demo.client import HOST
from nova_uniserver.demo.cloud import WATCHFUL, Cloud, Options, merged
from nova_uniserver.demo.machine import Machine, PlayedLog
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.errors import ErrorCount
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Event, Kind
from nova_uniserver.sources import weibull

Moment = tuple[float, Sequence[ErrorCount]]

HEALTHY = ("compute-2", "compute-3")
# Name and priority. The last has no mark, and so the default priority.
SERVERS: Sequence[tuple[str, int | None]] = (
    ("database", 3),
    ("web", 2),
    ("build", 1),
    ("batch", 0),
    ("legacy", None),
)
# One on each healthy host. That leaves room for two of the three that must move.
BYSTANDERS, HEALTHY_VCPUS = (("mail", 3, HEALTHY[0]), ("render", 0, HEALTHY[1])), 2
# These two join later, so that they take no part in the drain.
DOOMED, SPARE = "compute-4", "compute-5"
ON_DOOMED = (("report", 1), ("shop", 3))
HIGH = DEFAULT_PRIORITY = 2
# The injector gets a value for each ten minutes of a week.
INTERVAL, VALUES = 600, 1008
_IDLE: Options = {"uniserver": {"poll_interval": 1}}


class Row(NamedTuple):
    server: str
    priority: int
    first_host: str
    host: str
    status: str
    outcome: str


@dataclasses.dataclass
class Story:
    tell: Callable[[str], None]
    #: A host from a real log, and its errors. Without them the injector is used.
    logged_host: str = ""
    log: Sequence[Moment] = ()

    def run(self) -> list[Row]:
        self.tell("Starting Nova's API, conductor and scheduler, and placement.")
        options = merged(WATCHFUL, {"uniserver": {"poll_interval": 0.01}})
        with Cloud(options) as cloud:
            name = self._host_name()
            self._cloud, self._failing, self._alarmed = cloud, Machine(name), False
            with events.listening(self._narrate):
                self._start_hosts()
                first = self._boot([*((*s, name) for s in SERVERS), *BYSTANDERS])
                self.tell("Starting the recovery service.")
                cloud.start_recovery(coming=(DOOMED, SPARE))
                self._play()
                self._await_drain(first)
                self._await_restores()
                first |= self._lose_a_host()
            now = {each["id"]: each for each in cloud.admin.servers()}
            return [self._row(now[server], row) for server, row in first.items()]

    def _host_name(self) -> str:
        """Return the log's name for the failing host, if Nova would accept it."""
        name, taken = self.logged_host, (*HEALTHY, DOOMED, SPARE)
        usable = re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9._-]{0,62}", name)
        return name if usable and name.lower() not in taken else "compute-1"

    def _start_hosts(self) -> None:
        options: Options = {}
        if self.log:
            start, moments = self.log[0][0] - 1, self.log
            self._failing.log = PlayedLog()
            # The log's addresses are not those of the computer that runs the demo.
            options = {"uniserver_pages": {"max_pages": 0}}
        else:
            start = clock.now()
            moments = [(start + INTERVAL * n, ()) for n in range(1, VALUES + 1)]
            options = self._injector()
        self._playback = Playback(self._failing, start, moments)
        self._cloud.start(self._failing, options)
        for name in HEALTHY:
            self._cloud.start(Machine(name, HEALTHY_VCPUS), _IDLE)

    def _injector(self) -> Options:
        path = self._cloud.directory / "values"
        values = weibull.draw(shape=2, scale=0.6, count=VALUES, seed=1)
        path.write_text("".join(f"{value}\n" for value in values))
        return {
            "uniserver_margins": {"mode": "extended"},
            "uniserver_injector": {
                "enabled": True,
                "values_file": str(path),
                "interval": INTERVAL,
            },
        }

    def _boot(self, wanted: Sequence[tuple[str, int | None, str]]) -> dict[str, Row]:
        admin, first = self._cloud.admin, {}
        flavor = functools.cache(admin.flavor)
        ids = [admin.request(name, flavor(mark), host=at) for name, mark, at in wanted]
        for server, (name, mark, _) in zip(ids, wanted, strict=True):
            host = admin.await_idle(server)[HOST]
            priority = DEFAULT_PRIORITY if mark is None else mark
            first[server] = Row(name, priority, host, "", "", "")
            unmarked = ", the default" if mark is None else ""
            self.tell(f"Booted {name!r} (priority {priority}{unmarked}) on {host}.")
        return first

    def _play(self) -> None:
        source = "the log's errors" if self.log else "errors from the injector"
        self.tell(f"Time speeds up on {self._failing.name}, which now sees {source}.")
        self._playback.playing = True
        self._playback.over.wait()

    def _narrate(self, event: Event) -> None:
        if event.kind is Kind.STATE and self._playback.playing:
            # Time stands still from the first alarm, so that the drain can be seen.
            when = datetime.datetime.fromtimestamp(self._playback.now, datetime.UTC)
            self.tell(f"Its clock shows {when:%Y-%m-%d %H:%M} UTC.")
            self.tell(event.sentence)
            self._alarmed = True
            self._playback.halt()
        else:
            self.tell(event.sentence)

    def _await_drain(self, first: dict[str, Row]) -> None:
        name = self._failing.name
        if not self._alarmed:
            self.tell(f"Its errors never make {name} Unreliable, so nothing moves.")
            return
        there = {s: row.priority for s, row in first.items() if row.first_host == name}
        high = {server for server, priority in there.items() if priority >= HIGH}

        def drained() -> bool:
            return high <= self._subjects(Kind.MIGRATED) and self._cloud.admin.idle()

        wait_until(drained, f"the high-priority servers to leave {name}")
        self.tell(f"No high-priority server is left on {name}.")

    def _lose_a_host(self) -> dict[str, Row]:
        cloud, doomed = self._cloud, Machine(DOOMED, len(ON_DOOMED))
        self.tell(f"Next a host will fail without any error. Adding {DOOMED}.")
        cloud.start(doomed, _IDLE)
        first = self._boot([(*each, DOOMED) for each in ON_DOOMED])
        cloud.await_trust([DOOMED])
        self.tell(f"{DOOMED} dies without warning, and {SPARE} is added as a spare.")
        cloud.crash(doomed)
        cloud.start(Machine(SPARE, len(ON_DOOMED)), _IDLE)
        wait_until(
            lambda: set(first) <= self._subjects(Kind.EVACUATED),
            f"the servers of {DOOMED} to run again",
        )
        return first

    def _await_restores(self) -> None:
        admin, victims = self._cloud.admin, self._subjects(Kind.EVICTING)
        if not victims:
            return
        if State.UNAVAILABLE.name in admin.marks(self._failing.name):
            self.tell("An Unavailable host takes no server, so the evicted must wait.")
            return
        wait_until(
            lambda: all(
                admin.await_idle(each)["status"] == "ACTIVE" for each in victims
            ),
            "the evicted servers to return",
        )
        for found in map(admin.server, victims):
            self.tell(f"{found['name']!r} runs again, on {found[HOST]}.")
        self.tell("An Unreliable host keeps and takes servers of low priority.")

    def _subjects(self, kind: Kind) -> set[str]:
        return {e.server for e in self._cloud.events if e.kind is kind and e.server}

    def _row(self, found: Mapping[str, Any], first: Row) -> Row:
        server, host = found["id"], found[HOST] or ""
        if server in self._subjects(Kind.EVICTING):
            outcome = "evicted, restored" if host else "evicted"
        elif server in self._subjects(Kind.EVACUATED):
            outcome = "evacuated"
        else:
            outcome = "stayed" if host == first.first_host else "migrated"
        return first._replace(host=host, status=found["status"], outcome=outcome)


class Playback:
    """Speeds up a machine's clock: each poll jumps to the next moment."""

    def __init__(self, host: Machine, start: float, moments: Iterable[Moment]) -> None:
        self._machine, self._moments = host, iter(moments)
        self.now = start
        self.playing = False
        #: Set once playing has stopped and the last moment has been judged.
        self.over = threading.Event()
        host.clock = self._tick

    def halt(self) -> None:
        self.playing = False
        self.over.set()

    def _tick(self) -> float:
        if not self.playing:
            # Its polls are set up for playing, and would take the processor from Nova.
            time.sleep(0.3)
        elif moment := next(self._moments, None):
            self.now, errors = moment
            if self._machine.log:
                self._machine.log.add(errors)
        else:
            self.halt()
        return self.now
