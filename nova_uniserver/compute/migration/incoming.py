"""Drops requests that come late, and guards the live migrations to this host."""

import contextlib
from collections.abc import Iterator
from typing import Any

from nova import exception, objects

from nova_uniserver.cloud import records
from nova_uniserver.compat import abilities
from nova_uniserver.compute.collaborator import Collaborator, logging_failure
from nova_uniserver.compute.migration import volumes
from nova_uniserver.policy.migrations import FAILED, Migration
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.policy.repair import late_requests, live_migrations
from nova_uniserver.reporting.events import Kind


class IncomingRequests(Collaborator):
    def drops(self, request: str, server: str, why: Reason | None) -> bool:
        """Return whether there is a reason to drop the request, and report it."""
        if why:
            text = (
                f"drops an old request ({request}) for server {server}, because {why}"
            )
            self._executor.report(
                Kind.REFUSED, text, server, reason=why.code, request=request
            )
        return bool(why)

    def drops_action(self, name: str, instance: Any, task: str | None = None) -> bool:
        """Return whether the server has left this host, or lost the task."""
        now = records.server(self._context, instance.uuid)
        return self.drops(
            name, instance.uuid, late_requests.action(now, self._host, task)
        )

    def drops_rollback(self, context: Any, instance: Any, migrate_data: Any) -> bool:
        """Return whether the rollback would destroy the guest of a later move."""
        server, migration = instance.uuid, records.migration_in(migrate_data)
        why = late_requests.rollback(
            migration.id if migration else None,
            records.server(self._context, server),
            records.history(self._context, server),
            self._host,
            repeated=not migration and self._was_repeated(context, server),
        )
        return self.drops("rollback_live_migration_at_destination", server, why)

    def check(self, context: Any, instance: Any) -> None:
        """Fail a request that was given up, if it would cost its server the room here.

        The source refuses such a request. After that refusal the conductor takes the
        host that it has tried out of the server's allocation. After this one it stops.
        """
        server, request = instance.uuid, context.request_id
        if request not in self._manager.lost_requests.given_up(server, request):
            return
        now = records.server(self._context, server)
        moves = records.history(self._context, server)
        if late_requests.needs_room(now, moves, self._host):
            why = late_requests.GIVEN_UP
            self.drops("check_can_live_migrate_destination", server, why)
            raise exception.NoValidHost(reason=why.text)

    def leads_its_group(self, context: Any, instance: Any) -> bool:
        """Return whether we move the server here ahead of its affinity group.

        The scheduler has seen to it that the other members follow.
        """
        if instance.host == self._host or context.user_id not in self._manager.users:
            return False
        group = objects.InstanceGroup.get_by_instance_uuid(context, instance.uuid)
        return bool(group.policies == ["affinity"])

    @contextlib.contextmanager
    def preparing(self, context: Any, instance: Any) -> Iterator[None]:
        """Guard Nova's preparations, and undo them if the source gives up meanwhile."""
        manager, server = self._manager, instance.uuid
        manager.removals.await_release(server)
        if not abilities.CLAIMS:
            yield
            return
        before = volumes.connections(self._context, server)
        move = self._last_placed(server)
        repeated = self._was_repeated(context, server)
        why = late_requests.preparation(move, self._host, repeated=repeated)
        self._refuse("pre_live_migration", server, why)
        volumes.delete_leftovers(manager, context, instance)
        failed = False
        try:
            yield
        finally:
            with logging_failure(f"undo the preparations for server {server}"):
                last = self._last_placed(server)
                if move and last and last.id == move.id and last.status in FAILED:
                    failed = True
                    manager.source_connections.write_back(server, before)
                    volumes.delete_leftovers(manager, context, instance)
                    manager.network_api.setup_networks_on_host(
                        context, instance, self._host, teardown=True
                    )
        if failed:
            # Somebody else may have set that status, and the source would then go on.
            raise exception.MigrationError(reason="it has been marked as failed")

    def check_completion(self, instance: Any) -> None:
        """Raise if the server has moved on since its source sent this copy of it."""
        has_guest = self._manager.driver.instance_exists(instance)
        why = late_requests.completion(
            records.server_facts(instance),
            records.server(self._context, instance.uuid),
            records.last_move(self._context, instance.uuid),
            self._host,
            has_guest=has_guest,
        )
        self._refuse("post_live_migration_at_destination", instance.uuid, why)

    def _last_placed(self, server: str) -> Migration | None:
        """Return the server's newest move, whatever a late request does beside it."""
        moves = records.history(self._context, server)
        return next((m for m in moves if not live_migrations.is_unplaced(m)), None)

    def _refuse(self, request: str, server: str, why: Reason | None) -> None:
        """Drop an old request with an error, in case its sender still waits."""
        if self.drops(request, server, why):
            raise exception.MigrationError(reason=str(why))

    def _was_repeated(self, context: Any, server: str) -> bool:
        """Return whether another live migration has been requested since this one."""
        earlier = records.migration_requests(self._context, server)[1:]
        return any(each.request_id == context.request_id for each in earlier)
