"""Reads this host's servers and migrations through Nova's conductor."""

import dataclasses
import time
from collections.abc import Callable, Container, Mapping
from typing import Any

from nova import objects
from nova.compute import power_state

from nova_uniserver.cloud import records
from nova_uniserver.compat import records as compat
from nova_uniserver.compute import allocations, features
from nova_uniserver.policy import capabilities, priority, refusals
from nova_uniserver.policy.capabilities import Environment, Features
from nova_uniserver.policy.drain import GONE, PASSING, Move, Server, Stage, obstacles
from nova_uniserver.reporting import events

_STAGES = {
    "accepted": Stage.SENT,
    "queued": Stage.QUEUED,
    "preparing": Stage.QUEUED,
    "running": Stage.RUNNING,
    records.POST_COPY: Stage.UNDERWAY,
    "pre-migrating": Stage.UNDERWAY,
    "migrating": Stage.UNDERWAY,
    "post-migrating": Stage.UNDERWAY,
}
_MOVING_TASKS = ("migrating", "resize_prep", "resize_migrating", "resize_migrated")
# The statuses that a migration can have once its server is on the destination.
_MOVED = ("running", records.POST_COPY, "completed", "finished", "confirmed")
_RECENT_MOVES = 200
_SETTLING = "its last migration is being settled"
_GIB = 2**30
# Seconds for which an unfinished record counts although its server has no task.
# Nova clears the task before a rollback ends, and when the service restarts.
_LINGER = 120


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a server's last migration off this host stands."""

    id: int
    status: str
    destination: str | None
    started: float


@dataclasses.dataclass(frozen=True)
class Survey:
    servers: list[Server]
    #: The servers that we cold-migrated away and that await our confirmation.
    unconfirmed: list[str]
    #: Whether a cold migration of ours is still on its way there.
    leaving: bool
    #: By server.
    projects: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Servers:
    host: str
    context: Any
    settings: priority.PrioritySettings
    #: Asked only when there is a migration to judge, since it may call Keystone.
    our_user: Callable[[], str]
    #: Nova's own client, with the host's login for placement.
    placement: Any
    #: The servers whose last migration this host has yet to settle.
    unsettled: Container[str]
    #: The migrations whose guest has left, and which Nova is finishing.
    finishing: Container[int]
    environment: Environment
    #: By server, with the time of its last change. A look costs calls to the conductor.
    _features: dict[str, tuple[Any, Features]] = dataclasses.field(default_factory=dict)

    def survey(self) -> Survey:
        instances = objects.InstanceList.get_by_host(
            self.context,
            self.host,
            expected_attrs=["flavor", "pci_requests", "system_metadata", "info_cache"],
        )
        for gone in self._features.keys() - {each.uuid for each in instances}:
            del self._features[gone]
        unfinished = records.migrations(
            self.context, source_compute=self.host, status=[*_STAGES, "finished"]
        )
        cold = [
            each
            for each in unfinished
            if each.migration_type == "migration" and self._ours(each)
        ]
        stirring = {
            each.instance_uuid
            for each in unfinished
            if time.time() - (each.updated_at or each.created_at).timestamp() < _LINGER
        }
        return Survey(
            [
                self._server(instance, instance.uuid in stirring)
                for instance in instances
                if instance.vm_state not in GONE and instance.task_state != "deleting"
            ],
            [each.instance_uuid for each in cold if each.status == "finished"],
            any(each.status != "finished" for each in cold),
            {each.uuid: each.project_id for each in instances},
        )

    def last_outcome(self, server: str) -> Outcome | None:
        last = self._newest(server)
        if not last:
            return None
        started = last.created_at.timestamp()
        return Outcome(last.id, last.status, last.dest_compute, started)

    def refusal(self, server: str, since: float) -> str | None:
        """Return the rule by which the scheduler has last refused the server."""
        fault = objects.InstanceFault.get_latest_for_instance(self.context, server)
        fresh = fault and fault.created_at.timestamp() >= since
        return refusals.rule_in(fault.message) if fresh else None

    def drained(self, since: float) -> set[str]:
        """Return the servers that we have migrated off this host, or are about to."""
        moves = records.migrations(
            self.context, _RECENT_MOVES, source_compute=self.host, status=list(_MOVED)
        )
        return {
            each.instance_uuid
            for each in moves
            if each.migration_type != "evacuation"
            and (each.updated_at or each.created_at).timestamp() >= since
            and self._ours(each)
        }

    def undisturbed(self, server: Server) -> bool:
        """Whether it is still here, idle and locked or not as the survey found it."""
        now = records.instance(self.context, server.id)
        wanted = (self.host, None, server.locked)
        return now is not None and (now.host, now.task_state, now.locked) == wanted

    def reclaim(self, server: str) -> bool:
        """Give an idle server the allocation that our failed migration still holds.

        Nova does that itself, but only once, and placement may have been away.
        """
        last = self._newest(server)
        if not self._never_left(last):
            return False
        return allocations.give_back(self.placement, self.context, last)

    def _never_left(self, migration: Any) -> bool:
        """Ours, and failed without a destination, where the guest might now run."""
        return bool(
            migration
            and migration.status in records.FAILED
            and not migration.dest_compute
            and self._ours(migration)
        )

    def _spoiled(self, instance: Any) -> bool:
        """The conductor does that if the scheduler or Neutron does not answer."""
        if (instance.vm_state, instance.power_state) != ("error", power_state.RUNNING):
            return False
        last = self._newest(instance.uuid)
        # A later change means that the ERROR is somebody else's doing.
        return self._never_left(last) and bool(instance.updated_at <= last.updated_at)

    def _newest(self, server: str) -> Any:
        return records.newest_migration(self.context, server, source_compute=self.host)

    def _ours(self, migration: Any) -> bool:
        return bool(compat.requester(migration) == self.our_user())

    def _server(self, instance: Any, stirring: bool) -> Server:
        flavor = instance.flavor
        state, specs = instance.vm_state, flavor.extra_specs
        move, copied = None, 0
        moving = instance.task_state in _MOVING_TASKS
        migration = self._newest(instance.uuid) if moving or stirring else None
        if migration and (stage := _STAGES.get(migration.status)):
            stage = stage if migration.dest_compute else Stage.SCHEDULING
            stage = stage if moving else Stage.UNDERWAY
            started = migration.created_at.timestamp()
            ours, left = self._ours(migration), migration.id in self.finishing
            move = Move(migration.id, started, stage, ours, left)
            copied = migration.disk_total or 0
        settling = _SETTLING if instance.uuid in self.unsettled else None
        has = self._features_of(instance)
        live, cold = obstacles(state, has, self.environment)
        return Server(
            id=instance.uuid,
            name=instance.display_name or "",
            rank=priority.rank(flavor.name, specs, instance.project_id, self.settings),
            gib=flavor.memory_mb / 1024 + copied / _GIB,
            locked=instance.locked,
            task=instance.task_state or PASSING.get(state) or settling,
            live_obstacle=live,
            cold_obstacle=cold,
            move=move,
            spoiled=self._spoiled(instance),
            runs=instance.power_state in (power_state.RUNNING, power_state.PAUSED),
            unplugged=self._failed_migrations(instance.uuid) if has.direct_ports else 0,
        )

    def _features_of(self, instance: Any) -> Features:
        version = instance.updated_at, instance.vm_state, instance.task_state
        known = self._features.get(instance.uuid)
        if not known or known[0] != version:
            known = version, features.attachments(self.context, instance)
            self._features[instance.uuid] = known
        return features.read(instance, known[1])

    def _failed_migrations(self, server: str) -> int:
        """Count our recent live migrations of it that failed in the driver."""
        since = time.time() - capabilities.UNPLUG_MEMORY
        failed = records.migrations(
            self.context,
            instance_uuid=server,
            source_compute=self.host,
            migration_type="live-migration",
            status=list(records.FAILED),
        )
        return sum(
            self._ours(each)
            for each in failed
            if each.memory_total is not None and each.created_at.timestamp() >= since
        )


def note_start_of_copy(migrate_data: Any) -> None:
    """Record that a live migration has reached the driver, which unplugs SR-IOV ports.

    Its status will not tell. Nova fills in the same field, but only after some seconds.
    """
    if not (migrate_data and "migration" in migrate_data and migrate_data.migration):
        return
    try:
        migrate_data.migration.memory_total = 0
        migrate_data.migration.save()
    except Exception:
        # Nova would put the server into ERROR. The next save makes up for this one.
        events.LOG.exception("Cannot record the start of a migration:")
