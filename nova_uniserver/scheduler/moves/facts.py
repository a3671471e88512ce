"""Reads from a cell's database what the scheduler must know of a server that moves."""

import collections
import contextlib
import datetime
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from nova import availability_zones, objects
from oslo_config import cfg
from oslo_utils import timeutils

from nova_uniserver import clock
from nova_uniserver.cloud import marks, records
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.compat import abilities, cells, scheduler
from nova_uniserver.compat import records as compat
from nova_uniserver.compat.cells import db, models
from nova_uniserver.policy import migrations
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.policy.recovery import maintenance as maintenance_policy
from nova_uniserver.policy.scheduling import placement, stores
from nova_uniserver.policy.scheduling.placement import HostStatus, Purpose, Timeliness
from nova_uniserver.policy.scheduling.stores import Match
from nova_uniserver.scheduler.dependencies import Identity
from nova_uniserver.scheduler.moves import maintenance

_ACTIONS = ("evacuate", "live-migration", "migrate")
_SHELVE_STEPS = ("compute_shelve_instance", "compute_shelve_offload_instance")
_T = TypeVar("_T")


class _ReadOnce(functools.cached_property[_T]):
    """A cached property without the lock that Python 3.11 shares among all objects."""

    def __init__(self, read: Callable[[Any], _T]) -> None:
        super().__init__(read)
        self.lock = contextlib.nullcontext()


class FailedMoves(NamedTuple):
    """The recent moves of a server, or of its affinity group, by destination."""

    #: All that ended without moving their server.
    setbacks: collections.Counter[str]
    #: Those on which the destination has worked, and has failed.
    faults: collections.Counter[str]


class MoveFacts:
    """An evacuation or a migration that is being scheduled. Facts are read once."""

    def __init__(
        self, spec: Any, cell: Any, migration: Any, identity: Identity
    ) -> None:
        self.cell, self.migration = cell, migration
        self._spec, self._identity = spec, identity
        self.evacuation: bool = migration.migration_type == migrations.EVACUATION

    @classmethod
    def read(cls, spec: Any, identity: Identity) -> "MoveFacts | None":
        """Return the move, or None for a boot and all else that an owner requests.

        The migration's record tells, because a tenant can forge hints.
        """
        if (cell := cells.of(spec)) is None:
            return None
        with cells.as_admin(cell) as context:
            migration = records.last_record(context, spec.instance_uuid)
        if migration is None or migration.status not in migrations.STARTING:
            return None
        resize = migration.migration_type == "resize"
        return None if resize else cls(spec, cell, migration, identity)

    @_ReadOnce
    def ours(self) -> bool:
        """Whether one of our services is known to have asked for it."""
        return compat.requester(self.migration) in self._users

    @property
    def purpose(self) -> Purpose:
        if self.evacuation:
            return Purpose.EVACUATION
        if self.ours:
            return self._own_purpose
        # If no user of ours is known, a move off a failing host may be our drain.
        if not self._users and self.source.state is not State.RELIABLE:
            return Purpose.DRAIN
        return Purpose.MOVE

    @property
    def rescue(self) -> bool:
        """Whether it is held to the rules for our own evacuations and drains."""
        return self.ours or self.purpose is Purpose.DRAIN

    @_ReadOnce
    def source(self) -> HostStatus:
        return marks.status(self._source_node.stats)

    @property
    def takes_its_group(self) -> bool:
        """Whether the other members of an affinity group will be sent after it."""
        summary = _summary(self._source_node)
        return (
            self.evacuation or bool(summary and summary.drains_groups) or self.planned
        )

    @property
    def planned(self) -> bool:
        """Whether it is our migration for a maintenance, or back after one."""
        return self.ours and not self.evacuation and (self._homeward or self._marked)

    @_ReadOnce
    def marks(self) -> maintenance.MaintenanceMarks:
        return maintenance.read()

    def match(self, host: Any, spec: Any, store: str) -> Match:
        """Return how surely the host sees the disks that a server has in this store."""
        if not store or on_volumes(spec, live=not self.evacuation):
            return Match.PROVEN
        status = marks.status(host.stats)
        silent = not status.store and (status.dry_run or not runs_our_service(host))
        # Nova itself tests whether a live host shares files, but not RBD.
        if silent and not (self.evacuation or stores.is_rbd(store)):
            return Match.ASSUMED
        return stores.match(store, status.store, self._published_stores())

    def heartbeat(self, host: Any) -> Timeliness:
        last = host.service.get("last_seen_up")
        # The other drivers write no heartbeat into the database.
        if not last or cfg.CONF.servicegroup_driver != "db":
            return Timeliness.ON_TIME
        return self._heartbeats.judge(_seconds(last), _report_interval(host))

    @_ReadOnce
    def failures(self) -> FailedMoves:
        spec, source = self._spec, self.migration.source_compute
        servers = [spec.instance_uuid]
        if scheduler.group_policy(spec) == "affinity":
            servers += spec.instance_group.members
        window = datetime.timedelta(seconds=placement.FAILURE_WINDOW)
        since = timeutils.utcnow() - window
        with cells.as_admin(self.cell) as context:
            moves = _failed_moves(context, servers, source, since)
            steps = _failed_steps(context, servers, source, since) if moves else []
        ended = collections.Counter(host for host, _ in moves if host)
        failed = (host for host, status in moves if host and status == "failed")
        faults = collections.Counter(failed) | collections.Counter(steps)
        return FailedMoves(ended | faults, faults)

    @property
    def _own_purpose(self) -> Purpose:
        if not self.planned:
            return Purpose.DRAIN
        mark = self.marks.in_force.get(self.migration.source_compute)
        evict = bool(mark and mark.evict)
        return maintenance_policy.purpose(
            self.source, evict=evict, homeward=self._homeward
        )

    @property
    def _marked(self) -> bool:
        source = self.migration.source_compute
        return source in self.marks.in_force or source in self.marks.ended

    @property
    def _homeward(self) -> bool:
        """Whether it names its destination. Of our requests, only a return does."""
        spec = self._spec
        wanted = "requested_destination" in spec and spec.requested_destination
        return bool(wanted and "host" in wanted and wanted.host)

    def _published_stores(self) -> Iterator[str]:
        """Yield the stores of the cell's hosts. They are read when first needed."""
        yield from self._stores

    @_ReadOnce
    def _stores(self) -> set[str]:
        with cells.as_admin(self.cell) as context:
            return {
                marks.status(json.loads(s or "{}")).store for s in _all_stats(context)
            }

    @_ReadOnce
    def _source_node(self) -> Any:
        with cells.as_admin(self.cell) as context:
            host = self.migration.source_compute
            return objects.ComputeNodeList.get_all_by_host(context, host)[0]

    @_ReadOnce
    def _users(self) -> set[str]:
        return self._identity.users()

    @_ReadOnce
    def _heartbeats(self) -> placement.HeartbeatTimes:
        with cells.as_admin(self.cell) as context:
            return placement.HeartbeatTimes.among(
                _last_heartbeats(context), clock.now()
            )


def on_volumes(spec: Any, *, live: bool = False) -> bool:
    """Return whether a server needs no disk of its host's. Swap counts if it runs."""
    flavor = spec.flavor
    own = flavor.ephemeral_gb or (live and flavor.swap)
    return bool("is_bfv" in spec and spec.is_bfv and not own)


def runs_our_service(host: Any) -> bool:
    return "uniserver_state" in (host.stats or {})


def _summary(host: Any) -> host_summary.HostSummary | None:
    try:
        return host_summary.read(json.loads(host.cpu_info))
    except (TypeError, ValueError):
        return None


def _report_interval(host: Any) -> float:
    summary = _summary(host)
    # Nova turns the heartbeat off for an interval of 0.
    seconds = summary.report_interval if summary else cfg.CONF.report_interval
    return float(seconds if seconds > 0 else "inf")


def _seconds(moment: datetime.datetime) -> float:
    return moment.replace(tzinfo=datetime.UTC).timestamp()


@db.pick_context_manager_reader
def _last_heartbeats(context: Any) -> list[float]:
    query = db.model_query(context, models.Service, (models.Service.last_seen_up,))
    return [_seconds(stamp) for (stamp,) in query if stamp]


@db.pick_context_manager_reader
def _all_stats(context: Any) -> list[str | None]:
    query = db.model_query(context, models.ComputeNode, (models.ComputeNode.stats,))
    return [stats for (stats,) in query]


@db.pick_context_manager_reader
def _failed_moves(
    context: Any, servers: list[str], source: str, since: datetime.datetime
) -> list[Any]:
    move = models.Migration
    query = db.model_query(context, move, (move.dest_compute, move.status))
    return list(
        query.filter(
            move.instance_uuid.in_(servers),
            move.source_compute == source,
            move.status.in_(migrations.UNDONE),
            move.created_at > since,
        )
    )


@db.pick_context_manager_reader
def _failed_steps(
    context: Any, servers: list[str], source: str, since: datetime.datetime
) -> list[str]:
    """Return a host for each move that failed there, perhaps before Nova named it."""
    action, step = models.InstanceAction, models.InstanceActionEvent
    if not hasattr(step, "host"):
        return []
    query = (
        context.session.query(step.host, step.action_id)
        .select_from(step)
        .join(action, action.id == step.action_id)
        .filter(
            action.instance_uuid.in_(servers),
            action.action.in_(_ACTIONS),
            action.start_time > since,
            step.event.startswith("compute_"),
            step.result == "Error",
            step.host != source,
        )
    )
    return [host for host, _ in query.distinct()]


def in_the_volumes_zone(hosts: list[Any], spec: Any, cell: Any = None) -> list[Any]:
    """Return the hosts that can attach the volumes of a server that exists already.

    If [cinder] cross_az_attach is false, Nova attaches a volume only in its own zone.
    That is the zone of the server's last host, so Cinder need not be asked.
    A pinned zone wins. Nova does not enforce a pin to the default zone.
    """
    pinned = "availability_zone" in spec and spec.availability_zone
    if not (hosts and abilities.CELLS):
        return hosts
    if (cell := cell or cells.of(spec)) is None:
        return hosts
    with cells.as_admin(cell) as context:
        last = _last_host_with_volumes(context, spec.instance_uuid)
        # The option is of no use to Nova's scheduler, so its file often lacks it.
        if not last or (
            cfg.CONF.cinder.cross_az_attach and not _volumes_are_zoned(context)
        ):
            return hosts
        zone = pinned or availability_zones.get_host_availability_zone(context, last)
    return [host for host in hosts if _zone(host) == zone]


def _zone(host: Any) -> str:
    zones = (each.metadata.get("availability_zone") for each in host.aggregates)
    return str(next(filter(None, zones), cfg.CONF.default_availability_zone))


@db.pick_context_manager_reader
def _volumes_are_zoned(context: Any) -> bool:
    """Return whether any host of the cell says that volumes stay in their zone."""
    node = models.ComputeNode
    query = db.model_query(context, node, (node.id,))
    return (
        query.filter(node.stats.contains(f'"{placement.ZONED_VOLUMES}"')).first()
        is not None
    )


@db.pick_context_manager_reader
def _last_host_with_volumes(context: Any, server: str) -> str | None:
    """Return the server's host, or the one that shelved it. None if it has no volumes.

    Its own zone will not do: an offload clears that, and a failed move overwrites it.
    """
    disk, instance = models.BlockDeviceMapping, models.Instance
    disks = db.model_query(context, disk, (disk.id,))
    if not disks.filter(disk.instance_uuid == server, disk.volume_id != "").first():
        return None
    hosts = db.model_query(context, instance, (instance.host,))
    host: str | None = hosts.filter(instance.uuid == server).scalar()
    return host or _shelved_on(context, server)


def _shelved_on(context: Any, server: str) -> str | None:
    """Return the host that has last shelved the server, unless it has been removed."""
    action, step = models.InstanceAction, models.InstanceActionEvent
    steps = (
        db.model_query(context, step, (step.host,))
        .join(action, action.id == step.action_id)
        .filter(action.instance_uuid == server, step.event.in_(_SHELVE_STEPS))
    )
    host = steps.order_by(step.id.desc()).limit(1).scalar()
    node = models.ComputeNode
    nodes = db.model_query(context, node, (node.id,))
    return host if host and nodes.filter(node.host == host).first() else None
