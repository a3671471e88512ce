"""The progress of rolls, kept in the metadata of an aggregate without hosts.

It has a key for each host, which beside our other marks would slow each fence.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from nova_uniserver.cloud import codec
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import FORMAT
from nova_uniserver.exception import Refused
from nova_uniserver.policy.recovery.roll import Stage, Turn

NAME = "uniserver-roll"
_TURN, _RUNNER = "uniserver:roll_host:", "uniserver:roll_runner:"
Mark = TypeVar("Mark")


@dataclasses.dataclass(frozen=True)
class Runner:
    """A command that works on a roll."""

    aggregate: str = ""
    machine: str = ""
    #: Rises for as long as the command lives.
    renewals: int = 0


class Aggregate(NamedTuple):
    uuid: str
    name: str
    hosts: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Rolls:
    aggregates: list[Aggregate]
    metadata: Mapping[str, str]

    def turns(self, aggregate: str) -> dict[str, Turn]:
        """Return the turns by host. A host whose stage is unreadable begins again."""
        return self._all(f"{_TURN}{aggregate}:", Turn(Stage.EMPTYING))

    def turns_of(self, host: str) -> list[Turn]:
        """Return the host's turns in the rolls of all aggregates."""
        rolls = (self.turns(each.uuid) for each in self.aggregates)
        return [turns[host] for turns in rolls if host in turns]

    def runners(self) -> dict[str, Runner]:
        return self._all(_RUNNER, Runner())

    def _all(self, start: str, fallback: Mark) -> dict[str, Mark]:
        found = {}
        for key, text in self.metadata.items():
            if key.startswith(start):
                fields = None
                with contextlib.suppress(codec.Unreadable):
                    fields = codec.parse(text)
                found[key.removeprefix(start)] = codec.salvage(fallback, fields)
        return found


class RollStore:
    """Reads and writes the marks of rolls. To write None removes a mark."""

    def __init__(self, api: ComputeApi) -> None:
        self._api = api
        self._id: int | None = None

    def read(self) -> Rolls:
        views = self._api.call("GET", "/os-aggregates")["aggregates"]
        own = next((each for each in views if each["name"] == NAME), None)
        self._id = own["id"] if own else None
        return Rolls(
            [Aggregate(v["uuid"], v["name"], frozenset(v["hosts"])) for v in views],
            own["metadata"] if own else {},
        )

    def write_turns(self, aggregate: str, turns: Mapping[str, Turn | None]) -> None:
        self._write({f"{_TURN}{aggregate}:{h}": turn for h, turn in turns.items()})

    def write_runner(self, name: str, runner: Runner | None) -> None:
        self._write({_RUNNER + name: runner})

    def finish(self, aggregate: str, hosts: Iterable[str], runner: str) -> None:
        """Remove these hosts' turns and the runner's mark, in one request."""
        turns = (f"{_TURN}{aggregate}:{host}" for host in hosts)
        self._write(dict.fromkeys([*turns, _RUNNER + runner]))

    def erase(self) -> Iterator[tuple[str, str]]:
        """Remove the marks of all rolls, and yield what was removed with its name."""
        self.read()
        if self._id is not None:
            self._api.call("DELETE", f"/os-aggregates/{self._id}")
            yield "aggregate", NAME

    def _write(self, marks: Mapping[str, Any]) -> None:
        if not marks:
            return
        if self._id is None:
            self._create()
        metadata = {
            key: mark and codec.encode(mark, format=FORMAT)
            for key, mark in marks.items()
        }
        body = {"set_metadata": {"metadata": metadata}}
        self._api.call("POST", f"/os-aggregates/{self._id}/action", body)

    def _create(self) -> None:
        try:
            made = self._api.call(
                "POST", "/os-aggregates", {"aggregate": {"name": NAME}}
            )
            self._id = made["aggregate"]["id"]
        except Refused:
            # Another roll may have made it meanwhile.
            self.read()
            if self._id is None:
                raise
