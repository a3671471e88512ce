"""Reads what an incident has done to servers, from Nova's migrations and actions.

The times are Nova's, so a late reading gives the same result as a prompt one.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nova_uniserver.cloud import marks, times
from nova_uniserver.cloud.compute import ComputeApi, migration
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy import incidents as policy
from nova_uniserver.policy.incidents import Action, Impact, Incident, Outcome, Role
from nova_uniserver.policy.migrations import EVACUATION, Migration

# For each action after which a server runs again, the step that starts its guest.
_STARTING_STEPS = {
    "evacuate": "compute_rebuild_instance",
    "rebuild": "compute_rebuild_instance",
    "migrate": "compute_finish_resize",
    "unshelve": "compute_unshelve_instance",
    "start": "compute_start_instance",
    "reboot": "compute_reboot_instance",
}
_SHELVED = ("shelved", "shelved_offloaded")
# Seconds by which an action can begin before its migration is recorded.
_LEAD = 60.0


class ServerReading:
    """One reading of one incident's servers. It requests nothing twice."""

    def __init__(self, compute: ComputeApi, incident: Incident, now: float) -> None:
        self._compute, self._incident, self._now = compute, incident, now
        self._since = times.changes_since(incident.opened - 1)
        self._actions = functools.cache(compute.actions_if_any)
        self._server = functools.cache(compute.server)
        views = compute.migrations(source_compute=incident.host, **self._since)
        #: Oldest first.
        self._moves = [m for m in map(migration, views[::-1]) if incident.covers(m)]
        #: The moves that are under way.
        self.moving = policy.under_way(self._moves, now)

    @property
    def evacuating(self) -> bool:
        return any(each.kind == EVACUATION for each in self.moving)

    def incident(self, room: int, *, thorough: bool) -> Incident:
        """Return the incident with its servers, of which it may gain room more.

        Unless it is thorough, it makes no call for a single server.
        """
        incident, searched = self._incident, self._incident.searched
        found = [*incident.servers, *self._residents()]
        if thorough:
            found += filter(None, (policy.impact_of(incident, m) for m in self._moves))
            for move in self._moves:
                if move.id > searched and move not in self.moving:
                    found += self._victims(move)
            waiting = min((each.id for each in self.moving), default=None)
            done = (m.id for m in self._moves if waiting is None or m.id < waiting)
            searched = max([searched, *done])
        kept, truncated = policy.bounded(found, len(incident.servers) + room)
        followed = (self._follow(each, thorough=thorough) for each in kept)
        return policy.with_servers(
            incident,
            filter(None, followed),
            searched,
            truncated=truncated,
            moving=bool(self.moving),
        )

    @functools.cached_property
    def _on_host(self) -> Mapping[str, Server]:
        if not self._incident.outage:
            return {}
        return {each.id: each for each in self._compute.servers_on(self._incident.host)}

    @functools.cached_property
    def _changed(self) -> Sequence[Server]:
        """The fleet's servers that have changed in the incident, even deleted ones."""
        first = min(m.created for m in self._moves if m.id > self._incident.searched)
        return list(self._compute.servers(times.changes_since(first - 1)))

    def _residents(self) -> Iterator[Impact]:
        if self._incident.listed:
            return
        for each in self._on_host.values():
            launched = times.seconds(each.launched) if each.launched else 0.0
            if policy.is_resident(self._incident, each.state, launched):
                yield _named(Impact(each.id, Role.RESIDENT), each)

    def _follow(self, impact: Impact, *, thorough: bool) -> Impact | None:
        incident = self._incident
        pending = policy.is_pending(incident, impact)
        if not pending and impact in incident.servers:
            return impact
        if not (thorough or impact.id in self._on_host):
            return impact
        server = self._on_host.get(impact.id) or self._server(impact.id)
        impact = _named(impact, server) if server else impact
        if not pending:
            return impact
        down = impact.down or incident.opened
        # Only a server that has changed, and has come to rest, can be back.
        at_rest = not server or (
            not (server.task or server.state in ("error", *_SHELVED))
            and times.seconds(server.updated) >= down - 1
        )
        if at_rest and not thorough:
            return impact
        return policy.follow_server(
            incident,
            impact,
            state=server.state if server else "deleted",
            host=server.host if server else None,
            running=bool(
                server
                and server.running
                and not server.task
                and server.state != "error"
            ),
            actions=list(self._actions_since(impact.id, down)) if at_rest else [],
            now=round(self._now, 1),
        )

    def _actions_since(self, server: str, since: float) -> Iterator[Action]:
        for each in reversed(self._actions(server)):
            if (began := times.seconds(each["start_time"])) < since - _LEAD:
                continue
            step = None if each["message"] else _STARTING_STEPS.get(each["action"])
            events = self._compute.events(server, each["request_id"]) if step else ()
            ends = (
                round(times.seconds(event["finish_time"]), 1)
                for event in events
                if event["event"] == step and event["result"] == "Success"
            )
            yield Action(each["action"], began, max(ends, default=None))

    def _victims(self, move: Migration) -> Iterator[Impact]:
        """Yield those evicted from the host on which room was made for this move.

        No entry links a victim to its newcomer, so the host and the time decide.
        """
        for entry in self._actions(move.server):
            made = times.seconds(entry["start_time"])
            if entry["action"] == marks.MAKE_ROOM_ACTION and (
                move.created - 1 <= made <= move.updated + 1
            ):
                hosts = self._hosts_of(move.server, entry)
                for each in self._changed:
                    back = each.launched and times.seconds(each.launched) >= made - 1
                    if back or each.task or each.state in (*_SHELVED, "deleted"):
                        yield from self._eviction(each, move.created - 1, made, hosts)

    def _eviction(
        self, server: Server, since: float, until: float, hosts: set[str]
    ) -> Iterator[Impact]:
        actions = self._actions(server.id)[::-1]
        for index, entry in enumerate(actions):
            began = times.seconds(entry["start_time"])
            evicts = entry["action"] == marks.EVICT_ACTION and not entry["message"]
            if not (evicts and since <= began <= until):
                continue
            later = actions[index + 1 :]
            removals = (e for e in later if not e["action"].startswith("uniserver_"))
            removal = next(removals, None)
            # Ocata does not show a step's host.
            left = self._hosts_of(server.id, removal) if removal else set()
            if not (left and hosts) or left & hosts:
                victim = _named(Impact(server.id, Role.VICTIM), server)
                if any(e["action"] == marks.KEEP_STOPPED_ACTION for e in later[:1]):
                    yield victim._replace(outcome=Outcome.STOPPED)
                else:
                    yield victim._replace(down=round(began, 1))

    def _hosts_of(self, server: str, action: Mapping[str, Any]) -> set[str]:
        events = self._compute.events(server, action["request_id"])
        return {each["host"] for each in events if each.get("host")}


def _named(impact: Impact, server: Server) -> Impact:
    return impact._replace(name=policy.short_name(server.name), project=server.project)
