"""What a host that is not Reliable does about each of its servers.

The plan compares what is on the host with what should be. It needs no memory
to be safe: a service that restarts only loses its back-off.
"""

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence

from nova_uniserver.policy import capabilities
from nova_uniserver.policy.capabilities import Environment, Features
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.priority import Rank

# Nova records a migration a moment after it accepts the request for it.
RECORD_DELAY = 30.0
# Failed tries after which a server counts as stranded. The tries go on.
STRANDED_AFTER = 3
# Nova's states in which nothing of value runs or lies on the host.
GONE = ("deleted", "soft-delete", "shelved", "shelved_offloaded")
# Those that will pass, with what a server is then busy with.
PASSING = {"building": "building", "resized": "a resize awaits confirmation"}
# Seconds after which Nova, by default, stops waiting for the scheduler.
_SCHEDULING_LIMIT = 1800.0


class OnDeadline(enum.StrEnum):
    ABORT = "abort"
    FORCE_COMPLETE = "force_complete"


@dataclasses.dataclass(frozen=True)
class DrainSettings:
    max_concurrent: int
    deadline: float
    deadline_per_gib: float
    on_deadline: OnDeadline
    retry_interval: float
    max_retry_interval: float
    migrate_locked: bool
    cold_migration: bool
    delete_when_unavailable: bool


class MigrationStage(enum.Enum):
    #: Has no destination yet, perhaps because room is being made for it.
    SCHEDULING = enum.auto()
    #: Has a destination, but the order to begin has yet to reach this host.
    SENT = enum.auto()
    #: Being handed over. Nothing can be done about it.
    UNDERWAY = enum.auto()
    #: Has a destination but copies nothing yet. It can be aborted.
    QUEUED = enum.auto()
    #: Copies memory. It can be aborted or forced.
    RUNNING = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class OpenMigration:
    """An unfinished migration off this host."""

    id: int
    started: float
    stage: MigrationStage
    ours: bool
    #: Its guest has left, and the two hosts are tidying up.
    copied: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class DrainServer:
    id: str
    name: str
    rank: Rank
    #: What a migration may have to copy.
    gib: float
    locked: bool = False
    #: What else it is busy with, which will pass.
    task: str | None = None
    #: Why it cannot move live, and why not cold, which will not pass.
    live_obstacle: str | None = None
    cold_obstacle: str | None = None
    move: OpenMigration | None = None
    #: Our request put it into ERROR before anything was moved. Its guest runs.
    spoiled: bool = False
    #: Its guest is running or paused.
    runs: bool = True
    #: Its affinity group, and whether we have moved another member off this host.
    group: str | None = None
    follows: bool = False
    #: Our failed migrations that may have unplugged its SR-IOV ports.
    unplugged: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Tries:
    """How the drain of one server has gone so far."""

    #: When we asked for the migration whose end we have not seen yet.
    asked: float | None = None
    failures: int = 0
    #: The failures that were its own, not for lack of room.
    setbacks: int = 0
    not_before: float = 0.0
    last_failure: str = ""
    busy_since: float | None = None
    #: The migration that we have already aborted or forced.
    interrupted: int | None = None
    #: When we last saw a migration of it being scheduled.
    scheduled: float = 0.0


class DrainAction(enum.StrEnum):
    LIVE_MIGRATE = "live-migrate"
    COLD_MIGRATE = "cold-migrate"
    ABORT = "abort the migration of"
    FORCE_COMPLETE = "force the migration of"
    GIVE_UP = "give up the migration of"
    DELETE = "delete"
    RESET = "reset the state of"
    WAIT = "wait"
    STRAND = "strand"


MIGRATIONS = frozenset({DrainAction.LIVE_MIGRATE, DrainAction.COLD_MIGRATE})
DEPARTURES = MIGRATIONS | {DrainAction.DELETE}


@dataclasses.dataclass(frozen=True, slots=True)
class DrainStep:
    action: DrainAction
    server: DrainServer
    reason: str


def must_leave(rank: Rank, state: State) -> bool:
    return state is State.UNAVAILABLE or (state is State.UNRELIABLE and rank.high)


def obstacles(
    state: str, has: Features, environment: Environment
) -> tuple[str | None, str | None]:
    """Return why a server cannot move live, and why not cold."""
    live = capabilities.live_migrate(state, has, environment)
    cold = capabilities.cold_migrate(state, has, environment)
    return live.text if live else None, cold.text if cold else None


def deadline(server: DrainServer, settings: DrainSettings) -> float:
    """The seconds that a migration of this server may take."""
    return settings.deadline + settings.deadline_per_gib * server.gib


def failed(
    tries: Tries, why: str, now: float, jitter: float, settings: DrainSettings
) -> Tries:
    """Back off. A jitter from 0 to 1 keeps hosts from retrying in step."""
    pause = settings.retry_interval * 2 ** min(tries.failures, 32)
    return dataclasses.replace(
        tries,
        asked=None,
        failures=tries.failures + 1,
        not_before=now + min(pause, settings.max_retry_interval) * (1 - jitter / 4),
        last_failure=why,
    )


def plan(
    state: State,
    servers: Iterable[DrainServer],
    history: Mapping[str, Tries],
    now: float,
    settings: DrainSettings,
    *,
    fleet_in_trouble: bool = False,
    nowhere_to_go: bool = False,
    paused: bool = False,
    lull: bool = False,
) -> Iterator[DrainStep]:
    """The steps to take now, in order. A server that awaits its turn gets none."""
    servers = [_sparing_its_ports(server, state) for server in servers]
    queue = sorted(
        ((server, history.get(server.id, Tries())) for server in servers), key=_order
    )
    slots = settings.max_concurrent - sum(
        _holds_a_slot(server, tries, now, settings) for server, tries in queue
    )
    groups = _leaving_groups([server for server, _ in queue], state, settings)
    for server, tries in queue:
        leaves = must_leave(server.rank, state) or server.group in groups
        if server.move:
            yield from _supervise(server, server.move, tries, now, settings)
        elif server.spoiled:
            reason = "our request for a migration put it into ERROR while it runs"
            yield DrainStep(DrainAction.RESET, server, reason)
        elif leaves and not _just_asked(tries, now):
            step = _hindrance(server, tries, now, settings) or _way_out(
                server, state, fleet_in_trouble, settings
            )
            if step.action in MIGRATIONS and (bar := groups.get(server.group)):
                step = DrainStep(DrainAction.STRAND, server, bar)
            if paused and step.action in DEPARTURES:
                yield DrainStep(DrainAction.WAIT, server, "the host is paused")
            elif step.action not in MIGRATIONS:
                yield step
            elif lull:
                yield DrainStep(
                    DrainAction.WAIT, server, "the queue has only just returned"
                )
            elif nowhere_to_go:
                yield DrainStep(DrainAction.STRAND, server, "there is no Reliable host")
            elif slots > 0:
                slots -= 1
                yield step


def _sparing_its_ports(server: DrainServer, state: State) -> DrainServer:
    """Return the server, with an obstacle if its live migration is not tried again."""
    urgent = state is State.UNAVAILABLE
    obstacle = capabilities.live_migrate_again(server.unplugged, urgent=urgent)
    if server.live_obstacle or not obstacle:
        return server
    return dataclasses.replace(server, live_obstacle=obstacle.text)


def _leaving_groups(
    servers: Sequence[DrainServer], state: State, settings: DrainSettings
) -> dict[str | None, str | None]:
    """Return the affinity groups that must leave, each with why it cannot.

    We never part running members. Those that do not run stay behind.
    """
    groups: dict[str | None, str | None] = {}
    members = [(each, _immovable(each, settings)) for each in servers if each.group]
    for server, why in members:
        if server.follows or (must_leave(server.rank, state) and not why):
            groups[server.group] = None
    for server, why in members:
        if why and server.runs and server.group in groups and not server.follows:
            groups[server.group] = (
                f"server {server.id} of its affinity group cannot move, as {why}"
            )
    return groups


def _immovable(server: DrainServer, settings: DrainSettings) -> str | None:
    """Return why the server cannot be migrated, unless that will pass."""
    if why := _forbidden(server, settings):
        return why
    passing = server.task or server.spoiled
    return None if passing else _obstacle(server, settings)


def _forbidden(server: DrainServer, settings: DrainSettings) -> str | None:
    if server.rank.exempt:
        return "it is exempt"
    return "it is locked" if server.locked and not settings.migrate_locked else None


def _obstacle(server: DrainServer, settings: DrainSettings) -> str | None:
    """Return why the server can be migrated neither live nor cold."""
    if not server.live_obstacle:
        return None
    if server.cold_obstacle:
        both = dict.fromkeys((server.live_obstacle, server.cold_obstacle))
        return ", and ".join(both)
    if server.locked:
        return f"{server.live_obstacle}, and it is locked"
    if not settings.cold_migration:
        return f"{server.live_obstacle}, and cold_migration is off"
    return None


def _order(entry: tuple[DrainServer, Tries]) -> tuple[int, int, float, str]:
    """By priority, then small first. One that wasted the others' time goes behind."""
    server, tries = entry
    return tries.setbacks, -server.rank.priority, server.gib, server.id


def _just_asked(tries: Tries, now: float) -> bool:
    return tries.asked is not None and now - tries.asked < RECORD_DELAY


def _holds_a_slot(
    server: DrainServer, tries: Tries, now: float, settings: DrainSettings
) -> bool:
    """Anybody's migration does, since Nova would only queue ours behind it.

    While one is being tidied up, the next can already look for its host.
    """
    if server.move is None:
        return _just_asked(tries, now)
    in_time = _age(server.move, tries, now) < deadline(server, settings)
    return in_time and not server.move.copied


def _age(move: OpenMigration, tries: Tries, now: float) -> float:
    """The time that evictions took does not count against the copying."""
    if move.stage is MigrationStage.SCHEDULING:
        return now - move.started
    return now - max(move.started, tries.scheduled)


def _supervise(
    server: DrainServer,
    move: OpenMigration,
    tries: Tries,
    now: float,
    settings: DrainSettings,
) -> Iterator[DrainStep]:
    limit, age = deadline(server, settings), _age(move, tries, now)
    if (
        move.ours
        and move.stage is MigrationStage.SENT
        and age >= min(limit, RECORD_DELAY)
    ):
        yield DrainStep(
            DrainAction.GIVE_UP, server, "the order to begin it has not arrived"
        )
        return
    late = age - limit
    if late < 0:
        return
    if move.stage is MigrationStage.SCHEDULING:
        action = (
            DrainAction.STRAND
            if now - move.started > _SCHEDULING_LIMIT
            else DrainAction.WAIT
        )
        yield DrainStep(action, server, "the scheduler has not found it a host yet")
        return
    reason = f"its migration is not done after {limit:.0f} s"
    if (
        move.ours
        and move.stage is not MigrationStage.UNDERWAY
        and tries.interrupted != move.id
    ):
        force = (
            settings.on_deadline is OnDeadline.FORCE_COMPLETE
            and move.stage is MigrationStage.RUNNING
        )
        yield DrainStep(
            DrainAction.FORCE_COMPLETE if force else DrainAction.ABORT, server, reason
        )
    elif late >= limit:
        why = "cannot be stopped" if move.ours else "is not ours to stop"
        yield DrainStep(DrainAction.STRAND, server, f"{reason} and {why}")


def _hindrance(
    server: DrainServer, tries: Tries, now: float, settings: DrainSettings
) -> DrainStep | None:
    """Why nothing is done to the server now, if there is a reason."""
    if why := _forbidden(server, settings):
        return DrainStep(DrainAction.STRAND, server, why)
    if server.task:
        since = now if tries.busy_since is None else tries.busy_since
        stuck = now - since >= deadline(server, settings)
        action = DrainAction.STRAND if stuck else DrainAction.WAIT
        return DrainStep(action, server, f"it is busy ({server.task})")
    if now < tries.not_before:
        action = (
            DrainAction.STRAND if tries.failures >= STRANDED_AFTER else DrainAction.WAIT
        )
        return DrainStep(action, server, tries.last_failure)
    return None


def _way_out(
    server: DrainServer, state: State, fleet_in_trouble: bool, settings: DrainSettings
) -> DrainStep:
    reason = f"it has priority {server.rank.priority} and the host is {state.title()}"
    expendable = server.rank.marked and not server.rank.high and not server.locked
    if not must_leave(server.rank, state):
        reason = "its affinity group leaves the host"
    elif settings.delete_when_unavailable and expendable and not fleet_in_trouble:
        return DrainStep(DrainAction.DELETE, server, reason)
    if why := _obstacle(server, settings):
        return DrainStep(DrainAction.STRAND, server, why)
    if not server.live_obstacle:
        return DrainStep(DrainAction.LIVE_MIGRATE, server, reason)
    return DrainStep(
        DrainAction.COLD_MIGRATE, server, f"{reason}, but {server.live_obstacle}"
    )
