"""Decides what is done about each server of a host that is drained.

That is a host that is not Reliable, is in maintenance, or has servers that return to
their own host after its maintenance.

The plan compares what is on the host with what should be. It needs no memory to be
safe: a service that restarts only loses its back-off. The plan names every migration
that could start, and moves.py chooses those whose turn it is.
"""

import dataclasses
import enum
from collections.abc import Iterator, Mapping, Sequence

from nova_uniserver.policy import capabilities
from nova_uniserver.policy.capabilities import Obstacle
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.priority import Rank
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.recovery.moves import PLACING_TIME, Move, Urgency
from nova_uniserver.policy.scheduling import refusals

# Seconds within which Nova records a migration whose request it has accepted.
RECORD_DELAY = 30.0
# Failed tries after which a server counts as stranded. The tries go on.
STRANDED_AFTER = 3
# Nova's states in which nothing of value runs or lies on the host.
GONE = ("deleted", "soft-delete", "shelved", "shelved_offloaded")
# Nova's tasks for a server that is on its way off its host.
MOVING_TASKS = ("migrating", "resize_prep", "resize_migrating", "resize_migrated")
# Seconds after which Nova, by default, stops waiting for the scheduler.
_SCHEDULING_LIMIT = 1800.0


class OnDeadline(enum.StrEnum):
    ABORT = "abort"
    FORCE_COMPLETE = "force_complete"


@dataclasses.dataclass(frozen=True)
class DrainSettings:
    deadline: float
    deadline_per_gib: float
    on_deadline: OnDeadline
    retry_interval: float
    max_retry_interval: float
    migrate_locked: bool
    cold_migration: bool
    delete_when_unavailable: bool


class MigrationStage(enum.Enum):
    #: It has no destination yet, perhaps because room is being made for it.
    SCHEDULING = enum.auto()
    #: It has a destination, but the order to begin has not reached the source.
    SENT = enum.auto()
    #: It copies nothing yet, and can be aborted.
    QUEUED = enum.auto()
    #: It copies memory, and can be aborted or forced.
    RUNNING = enum.auto()
    #: It is a cold migration, is being rolled back, or is in post-copy.
    UNSTOPPABLE = enum.auto()
    #: Its guest has left, and the two hosts are cleaning up.
    COPIED = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class OpenMigration:
    """An unfinished migration off the host."""

    id: int
    started: float
    stage: MigrationStage
    ours: bool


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
    live_obstacle: Obstacle | None = None
    cold_obstacle: Obstacle | None = None
    move: OpenMigration | None = None
    #: Our request put it into ERROR before anything was moved. Its guest runs.
    needs_reset: bool = False
    #: Its guest is running or paused.
    runs: bool = True
    #: Its affinity group, and whether we have moved another member off this host.
    group: str | None = None
    follows: bool = False
    #: Our failed migrations that may have unplugged its SR-IOV ports.
    unplugged: int = 0
    #: An operator has asked for its move, so it moves even if it is stopped.
    planned: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class Tries:
    """How the drain of one server has gone so far."""

    #: When we requested the migration whose end we have not seen yet.
    requested: float | None = None
    #: The ID of its last migration before that request.
    after: int = 0
    failures: int = 0
    #: The failures that were its own, not for lack of room.
    setbacks: int = 0
    not_before: float = 0.0
    last_failure: Reason | None = None
    busy_since: float | None = None
    #: The migration that we have already aborted or forced.
    interrupted: int | None = None
    #: When we last saw a migration of it being scheduled.
    scheduled: float = 0.0


@dataclasses.dataclass(frozen=True)
class DrainingHost:
    """All that the plan for one host depends on."""

    name: str
    #: As the host has published it. Another host may have forged that.
    state: State
    servers: Sequence[DrainServer]
    #: By server.
    history: Mapping[str, Tries]
    paused: bool = False
    #: A migration would hang on the store that it has lost.
    storage_lost: bool = False
    #: No conductor or no scheduler has a heartbeat, so a request could get lost.
    control_plane_down: bool = False
    no_reliable_host: bool = False
    fleet_in_trouble: bool = False
    #: An operator has confirmed that the host is Unavailable, and it is no drill.
    state_confirmed: bool = False
    in_maintenance: bool = False
    #: By server, the host to which it returns after that host's maintenance.
    homes: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def must_lose(self, server: DrainServer) -> bool:
        return self.in_maintenance or must_leave(server.rank, self.state)

    def is_planned(self, server: DrainServer) -> bool:
        """Return whether an operator's request is the only reason to move it."""
        requested = self.in_maintenance or server.id in self.homes
        return requested and not must_leave(server.rank, self.state)

    def tries(self, server: DrainServer) -> Tries:
        return self.history.get(server.id, Tries())


class DrainAction(enum.StrEnum):
    LIVE_MIGRATE = "live-migrate"
    COLD_MIGRATE = "cold-migrate"
    ABORT = "abort"
    FORCE_COMPLETE = "force"
    DELETE = "delete"
    RESET = "reset"
    WAIT = "wait"
    STRAND = "strand"


MIGRATIONS = frozenset({DrainAction.LIVE_MIGRATE, DrainAction.COLD_MIGRATE})
DEPARTURES = MIGRATIONS | {DrainAction.DELETE}


@dataclasses.dataclass(frozen=True, slots=True)
class DrainStep:
    action: DrainAction
    server: DrainServer
    reason: Reason
    #: The host that a migration has to reach. None leaves the choice to the scheduler.
    destination: str | None = None


def must_leave(rank: Rank, state: State) -> bool:
    """Return whether a host in this state is too great a risk for such a server."""
    return state is State.UNAVAILABLE or (state is State.UNRELIABLE and rank.high)


def plan(host: DrainingHost, now: float, settings: DrainSettings) -> list[DrainStep]:
    """Return the step that each server needs now, if it needs any."""
    servers = [_sparing_its_ports(each, host.state) for each in host.servers]
    if host.in_maintenance or host.homes:
        servers = [
            dataclasses.replace(s, planned=host.in_maintenance or s.id in host.homes)
            for s in servers
        ]
    groups = _leaving_groups(servers, host, settings)
    steps = []
    for server in servers:
        tries = host.tries(server)
        leaves = host.must_lose(server) or server.group in groups
        returns = server.id in host.homes and not host.must_lose(server)
        if server.move:
            steps += _supervise(server, server.move, tries, now, settings)
        elif server.needs_reset:
            why = "our request for a migration put it into ERROR while it runs"
            steps.append(
                DrainStep(DrainAction.RESET, server, Reason("error_state", why))
            )
        elif _just_requested(tries, now):
            continue
        elif returns and (server.follows or not leaves):
            step = _hindrance(server, tries, now, settings)
            step = step or _way_home(server, servers, host, settings)
            steps.append(_held_back(step, host, None) or step)
        elif leaves:
            step = _hindrance(server, tries, now, settings)
            step = step or _way_out(server, host, settings)
            steps.append(_held_back(step, host, groups.get(server.group)) or step)
    return steps


def as_move(server: DrainServer, host: DrainingHost, placing: bool = False) -> Move:
    """Return the server's migration as the fleet's planner sees it."""
    urgency = Urgency.UNRELIABLE_HOST
    if host.state is State.UNAVAILABLE:
        urgency = Urgency.UNAVAILABLE_HOST
    elif host.is_planned(server):
        urgency = Urgency.MAINTENANCE if host.in_maintenance else Urgency.RETURN
    return Move(
        server.id,
        server.rank.priority,
        urgency,
        host.name,
        server.gib,
        host.tries(server).setbacks,
        placing,
    )


def under_way(
    host: DrainingHost, now: float, settings: DrainSettings
) -> Iterator[Move]:
    """Yield the host's migrations that count against the limits.

    An operator's counts too, since Nova would only queue ours behind it. One that has
    missed its deadline does not, and neither does one whose guest has left.
    """
    for server in host.servers:
        move, tries = server.move, host.tries(server)
        if move is None:
            since = tries.busy_since
            unrecorded = server.task in MOVING_TASKS and (
                since is None or now - since < RECORD_DELAY
            )
            if unrecorded or _just_requested(tries, now):
                yield as_move(server, host, placing=True)
        elif move.stage is not MigrationStage.COPIED:
            age = _age(move, tries, now)
            placing = move.stage is MigrationStage.SCHEDULING and age < PLACING_TIME
            if age < deadline(server, settings):
                yield as_move(server, host, placing)


def deadline(server: DrainServer, settings: DrainSettings) -> float:
    """Return the seconds that a migration of this server may take."""
    return settings.deadline + settings.deadline_per_gib * server.gib


def seen(tries: Tries, server: DrainServer, now: float) -> Tries:
    """Return the tries, with what a new reading of the server shows."""
    move = server.move
    scheduling = move and move.stage is MigrationStage.SCHEDULING
    inherited = move.started if move and move.ours else None
    return dataclasses.replace(
        tries,
        requested=inherited if tries.requested is None else tries.requested,
        busy_since=(tries.busy_since or now) if server.task else None,
        scheduled=now if scheduling else tries.scheduled,
    )


def why_it_stayed(
    server: DrainServer, last: Migration | None, tries: Tries, rule: str | None
) -> Reason:
    """Return why our migration has ended with the server still on its host.

    Last is that migration's record, and rule the scheduler's words for a refusal.
    """
    if last is None:
        return Reason("request_lost", "Nova lost the request for its migration")
    if server.needs_reset:
        why = "a part of the control plane failed or did not answer"
        return Reason("control_plane_failed", why)
    if last.destination is None:
        rule = rule or f"{refusals.NO_ROOM} for it and passes Nova's checks"
        why = rule.replace(refusals.NO_ROOM, "no Reliable host has room")
        return Reason("no_valid_host", why)
    migration = f"its migration to {last.destination}"
    if last.id == tries.interrupted:
        return Reason("deadline_missed", f"{migration} missed the deadline")
    return Reason("migration_failed", f"{migration} failed")


def failed(
    tries: Tries, why: Reason, now: float, jitter: float, settings: DrainSettings
) -> Tries:
    """Return the tries after one more failure, with a longer pause before the next.

    A jitter from 0 to 1 keeps servers that failed together from retrying together.
    """
    pause = settings.retry_interval * 2 ** min(tries.failures, 32)
    own = why.code not in ("no_valid_host", "request_lost", "control_plane_failed")
    return dataclasses.replace(
        tries,
        requested=None,
        failures=tries.failures + 1,
        setbacks=tries.setbacks + own,
        not_before=now + min(pause, settings.max_retry_interval) * (1 - jitter / 4),
        last_failure=why,
    )


def renewed(tries: Tries) -> Tries:
    """Return the tries without their failures, since an operator has asked again."""
    return dataclasses.replace(
        tries, failures=0, setbacks=0, not_before=0.0, last_failure=None
    )


def _hindrance(
    server: DrainServer, tries: Tries, now: float, settings: DrainSettings
) -> DrainStep | None:
    """Return why nothing is done to the server now, if there is a reason."""
    if why := _forbidden(server, settings):
        return DrainStep(DrainAction.STRAND, server, why)
    if server.task:
        since = now if tries.busy_since is None else tries.busy_since
        stuck = now - since >= deadline(server, settings)
        why = Reason("busy", f"it is busy ({server.task})")
        if stuck and server.task in MOVING_TASKS:
            # Only its host can refuse the request if that still arrives.
            text = "its migration request seems lost, and its host has not given it up"
            why = Reason("request_not_given_up", text)
        return DrainStep(DrainAction.STRAND if stuck else DrainAction.WAIT, server, why)
    if now < tries.not_before and tries.last_failure:
        stranded = tries.failures >= STRANDED_AFTER
        action = DrainAction.STRAND if stranded else DrainAction.WAIT
        return DrainStep(action, server, tries.last_failure)
    return None


def _way_out(
    server: DrainServer, host: DrainingHost, settings: DrainSettings
) -> DrainStep:
    """Return how the server leaves, or why it cannot."""
    rank, state = server.rank, host.state
    text = f"it has priority {rank.priority} and the host is {state.title()}"
    why = Reason("host_unreliable", text)
    if state is State.UNAVAILABLE:
        why = Reason("host_unavailable", text)
    # A published state alone deletes nothing.
    deleting = settings.delete_when_unavailable and host.state_confirmed
    expendable = rank.marked and not rank.high and not server.locked
    if host.in_maintenance and not must_leave(rank, state):
        why = Reason("maintenance", "the host is in maintenance")
    elif not must_leave(rank, state):
        why = Reason("group_leaves", "its affinity group leaves the host")
    elif deleting and expendable and not host.fleet_in_trouble:
        return DrainStep(DrainAction.DELETE, server, why)
    if obstacle := _obstacle(server, settings):
        return DrainStep(DrainAction.STRAND, server, obstacle)
    if not server.live_obstacle:
        return DrainStep(DrainAction.LIVE_MIGRATE, server, why)
    why = Reason(why.code, f"{why}, but {server.live_obstacle.text}")
    return DrainStep(DrainAction.COLD_MIGRATE, server, why)


def _way_home(
    server: DrainServer,
    servers: Sequence[DrainServer],
    host: DrainingHost,
    settings: DrainSettings,
) -> DrainStep:
    """Return how the server returns to its own host, or why it cannot."""
    home = host.homes[server.id]
    # A return is not worth a restart of a guest.
    settings = dataclasses.replace(settings, cold_migration=False)
    if _obstacle(server, settings) and server.live_obstacle:
        return DrainStep(DrainAction.STRAND, server, server.live_obstacle.reason)
    for other in servers if server.group and not server.follows else ():
        stays = host.homes.get(other.id) != home or _immovable(other, settings)
        if other.group == server.group and other.runs and stays:
            text = f"server {other.id} of its affinity group does not return"
            why = Reason("group_member_stays", text)
            return DrainStep(DrainAction.STRAND, server, why)
    cold = server.live_obstacle is not None
    action = DrainAction.COLD_MIGRATE if cold else DrainAction.LIVE_MIGRATE
    why = Reason("maintenance_return", f"the maintenance of its host {home} is over")
    return DrainStep(action, server, why, home)


def _held_back(
    step: DrainStep, host: DrainingHost, group_obstacle: Reason | None
) -> DrainStep | None:
    """Return what replaces a departure that its group or the fleet does not allow."""
    action, migrates = DrainAction.STRAND, step.action in MIGRATIONS
    if migrates and group_obstacle:
        why = group_obstacle
    elif step.action in DEPARTURES and host.paused:
        action, why = DrainAction.WAIT, Reason("host_paused", "the host is paused")
    elif step.action in DEPARTURES and host.storage_lost:
        text = "the host has lost its storage"
        action, why = DrainAction.WAIT, Reason("host_storage_lost", text)
    elif step.action in DEPARTURES and host.control_plane_down:
        text = "no conductor or no scheduler is known to have a heartbeat"
        action, why = DrainAction.WAIT, Reason("control_plane_down", text)
    elif migrates and host.no_reliable_host:
        why = Reason("no_reliable_host", "there is no Reliable host")
    else:
        return None
    return DrainStep(action, step.server, why)


def _supervise(
    server: DrainServer,
    move: OpenMigration,
    tries: Tries,
    now: float,
    settings: DrainSettings,
) -> list[DrainStep]:
    """Return the step for a migration that has missed its deadline, if any."""
    limit = deadline(server, settings)
    late = _age(move, tries, now) - limit
    action, text = DrainAction.STRAND, f"its migration is not done after {limit:.0f} s"
    stoppable = move.stage in (MigrationStage.QUEUED, MigrationStage.RUNNING)
    if late < 0:
        return []
    if move.stage is MigrationStage.SCHEDULING:
        why = Reason("scheduling", "the scheduler has not found it a host yet")
        action = action if now - move.started > _SCHEDULING_LIMIT else DrainAction.WAIT
    elif move.ours and stoppable and tries.interrupted != move.id:
        force = settings.on_deadline is OnDeadline.FORCE_COMPLETE
        force = force and move.stage is MigrationStage.RUNNING
        action = DrainAction.FORCE_COMPLETE if force else DrainAction.ABORT
        why = Reason("deadline_missed", text)
    elif late < limit:
        return []
    elif not move.ours:
        why = Reason("not_our_migration", f"{text}, and is not ours to stop")
    elif move.stage is MigrationStage.SENT:
        text = "its migration has not reached its host, which has not given it up"
        why = Reason("request_not_given_up", text)
    else:
        why = Reason("migration_stuck", f"{text}, and cannot be stopped")
    return [DrainStep(action, server, why)]


def _leaving_groups(
    servers: Sequence[DrainServer], host: DrainingHost, settings: DrainSettings
) -> dict[str | None, Reason | None]:
    """Return the affinity groups that must leave, each with why it cannot.

    Running members are never separated. Those that do not run stay behind.
    """
    groups: dict[str | None, Reason | None] = {}
    members = [(each, _immovable(each, settings)) for each in servers if each.group]
    for server, why in members:
        if server.follows or (host.must_lose(server) and not why):
            groups[server.group] = None
    for server, why in members:
        if why and server.runs and server.group in groups and not server.follows:
            text = f"server {server.id} of its affinity group cannot move, as {why}"
            groups[server.group] = Reason("group_member_stays", text)
    return groups


def _sparing_its_ports(server: DrainServer, state: State) -> DrainServer:
    """Return the server, with an obstacle if its live migration is not tried again."""
    urgent = state is State.UNAVAILABLE
    obstacle = capabilities.live_migrate_again(server.unplugged, urgent=urgent)
    if server.live_obstacle or not obstacle:
        return server
    return dataclasses.replace(server, live_obstacle=obstacle)


def _immovable(server: DrainServer, settings: DrainSettings) -> Reason | None:
    """Return why the server cannot be migrated, unless that will pass."""
    passing = server.task or server.needs_reset
    why = _forbidden(server, settings)
    return why or (None if passing else _obstacle(server, settings))


def _forbidden(server: DrainServer, settings: DrainSettings) -> Reason | None:
    if server.rank.exempt:
        return Obstacle.EXEMPT.reason
    locked = server.locked and not settings.migrate_locked
    return Obstacle.LOCKED.reason if locked else None


def _obstacle(server: DrainServer, settings: DrainSettings) -> Reason | None:
    """Return why the server can be migrated neither live nor cold."""
    live, cold = server.live_obstacle, server.cold_obstacle
    if server.planned and live is Obstacle.STOPPED:
        return Reason(live.value, f"{live.text}, and {cold.text}") if cold else None
    if not live or (settings.cold_migration and not (cold or server.locked)):
        return None
    cold = cold or (Obstacle.LOCKED if server.locked else None)
    if cold is live:
        return live.reason
    also = cold.text if cold else "cold_migration is off"
    return Reason(live.value, f"{live.text}, and {also}")


def _just_requested(tries: Tries, now: float) -> bool:
    return tries.requested is not None and now - tries.requested < RECORD_DELAY


def _age(move: OpenMigration, tries: Tries, now: float) -> float:
    """Return the migration's age. The time that evictions took does not count later."""
    if move.stage is MigrationStage.SCHEDULING:
        return now - move.started
    return now - max(move.started, tries.scheduled)
