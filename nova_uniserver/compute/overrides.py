"""Keeps the priority and the exemption that an admin has set for one server.

They are extra specs in the server's own copy of its flavor. No API writes that copy,
and every service reads it. Only a resize replaces it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from nova import objects
from oslo_utils import timeutils

from nova_uniserver import clock
from nova_uniserver.cloud import records
from nova_uniserver.cloud.host_commands import Changes
from nova_uniserver.compute.collaborator import Collaborator, ServerClaims
from nova_uniserver.exception import BadInput
from nova_uniserver.policy import notices, priority
from nova_uniserver.policy.priority import OVERRIDE_ACTION

if TYPE_CHECKING:
    from nova_uniserver.compute.manager import UniServerComputeManager

# Seconds for which a change is checked. Any request that has read the server before the
# change, even one of its owner, can save the old flavor again.
_CHECKED_FOR = 600.0


class _Change(NamedTuple):
    wanted: Changes
    checked_until: float


def apply(flavor: Any, wanted: Changes) -> Any:
    """Return a copy of the flavor that has these overrides and no others."""
    copy = flavor.obj_clone()
    copy.extra_specs = priority.with_overrides(flavor.extra_specs, wanted)
    # Nova saves a flavor that counts as changed with each change of its server.
    copy.obj_reset_changes()
    return copy


def carried_over(instance: Any, flavor: Any) -> Any:
    """Return the server's next flavor, with the overrides of its present one."""
    own = _of(instance.flavor)
    return flavor if own == _of(flavor) else apply(flavor, own)


class ServerOverrides(Collaborator):
    """It also works in a dry run, since it only stores what an admin has ordered."""

    def __init__(self, manager: "UniServerComputeManager") -> None:
        super().__init__(manager)
        self._recent: dict[str, _Change] = {}
        self._writers = ServerClaims()

    def change(self, context: Any, server: str, changes: Changes) -> None:
        """Store an admin's changes, or raise BadInput."""
        with self._writers.claim(server, alone=True):
            instance = records.instance(self._context, server, "flavor")
            if not instance or instance.host != self._host:
                raise BadInput("the server has left; try again")
            if notices.has_our_task(instance.vm_state, instance.task_state):
                raise BadInput(
                    "the server waits for its eviction; to call that off, run "
                    f"'nova-uniserver pause {self._host}', and try again when the "
                    "wait has ended"
                )
            if instance.task_state:
                raise BadInput(f"the server is busy ({instance.task_state}); try again")
            if instance.vm_state == "resized":
                raise BadInput("first confirm or revert the server's resize")
            self.restore(instance)
            wanted = _of(apply(instance.flavor, {**_of(instance.flavor), **changes}))
            objects.InstanceAction.action_start(context, server, OVERRIDE_ACTION)
            instance.flavor = apply(instance.flavor, wanted)
            _save(instance)
            self._recent[server] = _Change(wanted, clock.monotonic() + _CHECKED_FOR)
        self._manager.wake("overrides")

    def restore(self, instance: Any) -> bool:
        """Put a recent change into this record. Return whether it was missing."""
        recent = self._recent.get(instance.uuid)
        if not recent or _of(instance.flavor) == recent.wanted:
            return False
        instance.flavor = apply(instance.flavor, recent.wanted)
        return True

    def check(self) -> float | None:
        """Store each recent change again that an older request has overwritten."""
        for server in list(self._recent):
            with self._writers.claim(server, alone=True):
                instance = records.instance(self._context, server, "flavor")
                if not instance or instance.host != self._host:
                    del self._recent[server]
                elif instance.task_state:
                    continue
                elif self.restore(instance):
                    _save(instance)
                elif clock.monotonic() > self._recent[server].checked_until:
                    del self._recent[server]
        return self._settings.retry_interval if self._recent else None


def _of(flavor: Any) -> Mapping[str, str]:
    return priority.overrides(flavor.extra_specs if "extra_specs" in flavor else {})


def _save(instance: Any) -> None:
    # The recovery service lists the servers that have changed.
    instance.updated_at = timeutils.utcnow()
    instance.save()
