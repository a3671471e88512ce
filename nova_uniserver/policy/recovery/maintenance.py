"""Decides what is particular to a maintenance. drain.py plans its moves.

All of it follows from the marks and from Nova's migration records, so a command and any
recovery service come to the same result.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from nova_uniserver.policy import migrations
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.recovery.drain import STRANDED_AFTER
from nova_uniserver.policy.scheduling.placement import HostStatus, Purpose

#: Seconds for which the end of a maintenance stays marked at least. A migration that
#: was requested just before the end may still be on its way to the scheduler.
AFTERMATH = 60.0
#: Seconds after the end at which the servers that are still away stay where they are.
RETURN_TIME = 6 * 3600.0


class AwayServer(NamedTuple):
    """A server that a maintenance has moved away, and that has not come back."""

    #: Where our last move has taken it.
    host: str
    #: Our failed migrations since then.
    failures: int = 0

    @property
    def given_up(self) -> bool:
        return self.failures >= STRANDED_AFTER


class MovedServers(NamedTuple):
    """What has become of the servers that we have moved off a host."""

    away: dict[str, AwayServer]
    back: set[str]


def moved_servers(
    home: str, since: float, records: Iterable[Migration], user: str
) -> MovedServers:
    """Return where the servers are that this user has migrated off a host since then.

    A server that anybody else has moved afterwards is where they want it.
    """
    by_server = collections.defaultdict(list)
    # Nova keeps whole seconds.
    for each in sorted(records, key=lambda each: (each.created, each.id)):
        if each.created >= since - 1:
            by_server[each.server].append(each)
    away, back = dict[str, AwayServer](), set[str]()
    for server, moves in by_server.items():
        for move in moves:
            ours, place = move.user == user, away.get(server)
            if move.status in migrations.FAILED:
                if ours and place:
                    away[server] = place._replace(failures=place.failures + 1)
            elif move.status not in migrations.ARRIVED or not move.destination:
                continue
            elif move.destination == home:
                back.update([server] if away.pop(server, None) else [])
            elif not ours and move.source != move.destination:
                away.pop(server, None)
            elif place or (
                ours and move.source == home and move.kind != migrations.EVACUATION
            ):
                away[server] = AwayServer(move.destination)
    return MovedServers(away, back - away.keys())


def is_finished(age: float, *, waiting: bool) -> bool:
    """Return whether the mark of an end may go, this many seconds after that end."""
    return age >= RETURN_TIME or (age >= AFTERMATH and not waiting)


def purpose(source: HostStatus, *, evict: bool, homeward: bool) -> Purpose:
    """Return the purpose of our migration for a maintenance, or back after one.

    Only a drain evicts. A failing host's servers lose no right by its maintenance.
    """
    failing = source.state is not State.RELIABLE and not source.dry_run
    return Purpose.DRAIN if (evict or failing) and not homeward else Purpose.MAINTENANCE
