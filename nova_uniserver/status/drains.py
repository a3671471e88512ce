"""Reads the servers of a draining host into what the drain's policy takes."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from nova_uniserver.cloud import times
from nova_uniserver.cloud.compute import MIGRATION_USERS, RECENT, ComputeApi
from nova_uniserver.cloud.compute import migration as as_migration
from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy import capabilities, migrations
from nova_uniserver.policy.capabilities import Environment, Features
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.migrations import Migration
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.policy.recovery import maintenance
from nova_uniserver.policy.recovery.drain import (
    GONE,
    MOVING_TASKS,
    DrainServer,
    MigrationStage,
    OpenMigration,
)
from nova_uniserver.policy.scheduling import refusals
from nova_uniserver.status.groups import AffinityGroups
from nova_uniserver.status.room import Room

#: Seconds for which servers follow their group off a host that is Reliable again.
FOLLOW_TIME = 3600.0
# Seconds for which an unfinished record counts although its server has no task. Nova
# clears the task before a rollback ends, and when the compute service restarts.
_LINGER = 120.0
_STAGES = {
    migrations.ACCEPTED: MigrationStage.SENT,
    **dict.fromkeys(migrations.QUEUED, MigrationStage.QUEUED),
    migrations.COPYING[0]: MigrationStage.RUNNING,
}
# Nova's states that will pass, with what a server is then busy with.
_PASSING = {"building": "building", "resized": "a resize awaits confirmation"}
#: In the place of a rule. The conductor records that after it has freed the server.
PENDING = ""
# Nova's tasks for a server that is shelved or soft-deleted, and whose guest will start.
_STARTING_TASKS = ("unshelving", "spawning", "powering-on", "restoring")
_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class HostReading:
    """What Nova shows of one host's servers."""

    servers: Sequence[DrainServer] = ()
    #: The same servers as the API shows them, by ID.
    views: Mapping[str, Server] = dataclasses.field(default_factory=dict)
    #: The latest migrations off the host, newest first.
    departures: Sequence[Migration] = ()
    #: The servers that we have cold-migrated, and that await our confirmation.
    unconfirmed: Sequence[str] = ()
    #: A migration is under way, or awaits that confirmation.
    busy: bool = False
    #: By server, the migration of the member of its affinity group that it follows.
    followed: Mapping[str, Migration] = dataclasses.field(default_factory=dict)

    def last_migration(self, server: str) -> Migration | None:
        """Return the server's newest record. An older one can stay open for good."""
        return next((each for each in self.departures if each.server == server), None)


class DrainReader:
    """Reads one host after another, for the recovery service or for a command."""

    def __init__(
        self,
        compute: ComputeApi,
        priorities: PrioritySettings,
        environment: Environment,
        user: str | None = None,
        *,
        brief: bool = False,
    ) -> None:
        """A command names the recovery service's user.

        Its reader inspects every server, or none by itself if it is brief.
        """
        self._brief = brief
        self._compute, self._placement = compute, PlacementApi(compute.access)
        self._priorities, self._environment, self._user = priorities, environment, user
        self._groups = AffinityGroups(compute, once=user is not None)
        self._feature_reader = FeatureReader(compute)
        #: By server, its features and the view to which they belong.
        self._inspected: dict[str, tuple[Server, Features]] = {}

    def read(
        self,
        host: str,
        state: State,
        summary: HostSummary | None,
        now: float,
        last: HostReading | None = None,
        requested: Collection[str] | None = None,
    ) -> HostReading:
        """Return the host's servers.

        Given the servers whose migration has been requested, it only brings the last
        reading's migrations up to date, which takes a call or two.
        """
        last = last or HostReading()
        if requested is None:
            found = self._compute.servers_on(host, expected=last.views)
            departures = self._compute.departures(source_compute=host)
        else:
            found, departures = self._poll(host, last, requested)
        views = {s.id: s for s in found if s.state not in GONE and s.task != "deleting"}
        for gone in last.views.keys() - views.keys():
            self._inspected.pop(gone, None)
        reading = HostReading((), views, departures)
        since = now - FOLLOW_TIME if state is State.RELIABLE else 0
        groups = self._groups.by_member(views)
        here = {groups[server] for server in views if server in groups}
        begun = [
            (group, each)
            for member, group in (groups.items() if here else ())
            if group in here and member not in views
            for each in self._departures_of(member, host, departures)
            if each.status in (*migrations.COPYING, *migrations.ARRIVED)
            and each.updated >= since
            and self.is_ours(each)
        ]
        servers, followed = [], {}
        for view in views.values():
            group = groups.get(view.id)
            if (group or self._user is not None) and not self._brief:
                self.inspect(view)
            server = self._server(view, reading, summary, now)
            moves = (move for each, move in begun if each == group)
            left = max(moves, key=lambda move: move.id, default=None)
            if left and not self._arrived_after(left.id, view):
                followed[view.id] = left
            follows = view.id in followed
            servers.append(dataclasses.replace(server, group=group, follows=follows))
        cold = [m for m in departures if m.kind == migrations.COLD and self.is_ours(m)]
        unconfirmed = [each.server for each in cold if each.status == "finished"]
        busy = any(each.move or each.task in MOVING_TASKS for each in servers) or any(
            each.status in (*migrations.RESIZING, "finished") for each in cold
        )
        return HostReading(servers, views, departures, unconfirmed, busy, followed)

    def inspect(self, view: Server) -> bool:
        """Read all of a server's features. Return whether that can change its plan.

        That takes several calls, so a drain does it only when the server's turn comes.
        """
        if self.has_inspected(view):
            return False
        has, environment = self._feature_reader.read(view), self._environment
        self._inspected[view.id] = view, has
        known = obstacles(view, view.features(), environment)
        return has.direct_ports or obstacles(view, has, environment) != known

    def has_inspected(self, view: Server) -> bool:
        return self._inspected.get(view.id, (None,))[0] == view

    def is_ours(self, migration: Migration) -> bool:
        """Return whether the recovery service has requested this drain."""
        user = self._compute.user() if self._user is None else self._user
        return migration.kind != migrations.EVACUATION and migration.user == user

    def never_left(self, migration: Migration | None) -> bool:
        """Return whether it is ours, and has failed before it had a destination."""
        return bool(
            migration
            and migration.status in migrations.FAILED
            and not migration.destination
            and self.is_ours(migration)
        )

    def refusal(self, migration: Migration) -> str | None:
        """Return the rule by which the scheduler has refused it, None or PENDING."""
        steps = self._compute.events_of(migration)
        if not all(each["finish_time"] for each in steps):
            return PENDING
        details = (each.get("details") or "" for each in steps)
        return next(filter(None, map(refusals.rule_in, details)), None)

    def room(self, view: Server) -> frozenset[str]:
        """Return the providers that show room for the server."""
        return Room(self._placement).hosts(view)

    def _poll(
        self, host: str, last: HostReading, requested: Collection[str]
    ) -> tuple[list[Server], list[Migration]]:
        """Return servers and migrations, reading only what may have changed."""

        def departures() -> list[Migration]:
            moving = sum(bool(each.move or each.task) for each in last.servers)
            limit = 2 * (moving + len(requested)) + 2
            polled = self._compute.departures(limit, source_compute=host)
            known = {each.id: each for each in (*last.departures, *polled)}
            return sorted(known.values(), key=lambda each: -each.id)

        now, views = HostReading(departures=departures()), dict(last.views)
        for view in last.views.values():
            newest, moving = now.last_migration(view.id), view.task in MOVING_TASKS
            if moving and newest and newest.status in migrations.UNDER_WAY:
                continue
            if moving or view.id in requested or newest != last.last_migration(view.id):
                found = self._compute.server(view.id)
                del views[view.id]
                if found and found.host == host:
                    views[view.id] = found
                    if not found.task:
                        # Its migration may have ended since the list was read.
                        now = HostReading(departures=departures())
        return list(views.values()), list(now.departures)

    def _departures_of(
        self, server: str, host: str, departures: Sequence[Migration]
    ) -> list[Migration]:
        """Return a server's migrations off the host, even if many have followed."""
        if len(departures) < RECENT:
            return [each for each in departures if each.server == server]
        return self._compute.departures(source_compute=host, instance_uuid=server)

    def _arrived_after(self, departure: int, view: Server) -> bool:
        """Return whether it came after that migration, as in its group's return."""
        return any(
            each["id"] > departure
            and each["dest_compute"] == view.host != each["source_compute"]
            and each["status"] not in migrations.UNDONE
            for each in self._compute.migrations(instance_uuid=view.id)
        )

    def _features(self, view: Server) -> Features:
        known = self._inspected.get(view.id)
        return known[1] if known and known[0] == view else view.features()

    def _server(
        self,
        view: Server,
        reading: HostReading,
        summary: HostSummary | None,
        now: float,
    ) -> DrainServer:
        last, has = reading.last_migration(view.id), self._features(view)
        if summary and view.pci_aliases <= set(summary.migratable_aliases):
            has = dataclasses.replace(has, passthrough=False)
        live, cold = obstacles(view, has, self._environment)
        if not self._compute.is_newer_than_ocata():
            # It records a cold migration too late for the scheduler to know it as ours.
            cold = capabilities.Obstacle.OLD_NOVA
        move, disk_gib = self._open_migration(view, last, now)
        task = view.task or _PASSING.get(view.state)
        if not (task or move) and last and self._is_being_repaired(last):
            task = "its host is repairing its last migration"
        return DrainServer(
            view.id,
            view.name,
            view.rank(self._priorities),
            view.flavor["ram"] / 1024 + disk_gib,
            locked=view.locked,
            task=task,
            live_obstacle=live,
            cold_obstacle=cold,
            move=move,
            needs_reset=self._needs_reset(view, last),
            runs=view.running or view.paused,
            unplugged=self._unplugged(view, reading, now) if has.direct_ports else 0,
        )

    def _open_migration(
        self, view: Server, last: Migration | None, now: float
    ) -> tuple[OpenMigration | None, float]:
        """Return the server's unfinished migration, and the GiB of disk it copies."""
        moving = view.task in MOVING_TASKS
        if not last or last.status not in migrations.UNDER_WAY:
            return None, 0
        if not moving and now - last.updated >= _LINGER:
            return None, 0
        stage, disk = MigrationStage.UNSTOPPABLE, 0
        if moving and not last.destination:
            stage = MigrationStage.SCHEDULING
        elif moving:
            stage = _STAGES.get(last.status, stage)
        if stage is MigrationStage.RUNNING:
            progress = self._compute.migration_progress(last)
            disk = progress.get("disk_total_bytes") or 0
            if (
                progress.get("memory_total_bytes")
                and progress["memory_remaining_bytes"] == 0
            ):
                stage = MigrationStage.COPIED
        move = OpenMigration(last.id, last.created, stage, self.is_ours(last))
        return move, disk / _GIB

    def _is_being_repaired(self, last: Migration) -> bool:
        """Return whether our failed migration still holds the server's allocation.

        It had a destination, so only the source knows where the guest runs.
        """
        failed = last.status in migrations.FAILED and last.destination
        return bool(failed and self.is_ours(last) and self._placement.claim(last.uuid))

    def _needs_reset(self, view: Server, last: Migration | None) -> bool:
        """Return whether our request alone has put a running server into ERROR.

        The conductor does that if the scheduler or Neutron does not answer.
        """
        if view.state != "error" or not (view.running and last):
            return False
        # A later change means that the ERROR is somebody else's doing.
        return self.never_left(last) and times.seconds(view.updated) <= last.updated

    def _unplugged(self, view: Server, reading: HostReading, now: float) -> int:
        """Count our recent failed migrations that got as far as unplugging ports."""
        return sum(
            (step["event"], step["result"]) == ("compute_pre_live_migration", "Success")
            for each in self._departures_of(
                view.id, view.host or "", reading.departures
            )
            if each.kind == migrations.LIVE
            and each.status in migrations.FAILED
            and each.created >= now - capabilities.UNPLUG_MEMORY
            and each.destination
            and self.is_ours(each)
            for step in self._compute.events_of(each)
        )


def allocated_servers(compute: ComputeApi, host: str) -> list[Server]:
    """Return the servers with an allocation on a host that are on it, or may soon be.

    Each costs a call. An allocation that a server has left behind does not count.
    """
    found = filter(None, map(compute.server, sorted(compute.consumers_on(host))))
    return [
        each
        for each in found
        if each.state not in GONE or each.task in _STARTING_TASKS
        if each.host == host or each.task or each.state == "building"
    ]


def moved_servers(
    compute: ComputeApi, host: str, since: float, user: str
) -> maintenance.MovedServers:
    """Return where the servers are that this user has migrated off a host since."""
    if compute.is_newer_than_ocata():
        api = ComputeApi(compute.access, MIGRATION_USERS)
        views = api.migrations(**times.changes_since(since - 1))
        records = list(map(as_migration, views))
    else:
        records = compute.departures()
    return maintenance.moved_servers(host, since, records, user)


def obstacles(
    view: Server, has: Features, environment: Environment
) -> tuple[capabilities.Obstacle | None, capabilities.Obstacle | None]:
    """Return why a server cannot move live, and why not cold."""
    return (
        capabilities.live_migrate(view.state, has, environment),
        capabilities.cold_migrate(view.state, has, environment),
    )
