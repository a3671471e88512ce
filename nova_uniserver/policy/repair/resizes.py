"""What a host does about a resize or a cold migration that a dead host has broken off.

The server keeps the flavor and the host that Nova's record of it shows.
"""

import dataclasses
from collections.abc import Iterable

from nova_uniserver.policy.migrations import RESIZING, UNCONFIRMED
from nova_uniserver.policy.priority import OVERRIDE_ACTION
from nova_uniserver.policy.recovery.restore import NEUTRAL


@dataclasses.dataclass(frozen=True, slots=True)
class Resize:
    """A server's last resize, on which Nova no longer works."""

    status: str
    #: Nova still keeps the old or the new flavor. It drops both when a resize ends.
    flavors_kept: bool
    #: The server is on the resize's source.
    at_source: bool
    #: An evacuation has been requested since.
    evacuated: bool
    #: Another kind of move has been requested since, or an evacuation has succeeded.
    superseded: bool = False


def broken_off(resize: Resize) -> bool:
    """Return whether anything is left to do for the resize.

    One that has failed by itself is left to the operator, who may need its snapshot.
    """
    if resize.superseded:
        return False
    if resize.status == "error":
        # Nova also sets this when it finds that an evacuation has overtaken it.
        return resize.flavors_kept and resize.evacuated
    return resize.status in (*RESIZING, *UNCONFIRMED) or (
        resize.status == "reverted" and resize.flavors_kept
    )


def final_status(resize: Resize) -> str:
    """Return the status that says where the resize has left the server."""
    if resize.status in UNCONFIRMED:
        return "confirmed"
    if resize.status == "reverted":
        return "reverted" if resize.at_source else "confirmed"
    return "error"


def needs_its_snapshot(resize: Resize) -> bool:
    """Return whether a revert may have failed in its rollback, and needs a repair."""
    return resize.status == "error" and resize.at_source and not resize.flavors_kept


def may_be_half_rolled_back(resize: Resize, actions: Iterable[str]) -> bool:
    """Return whether the source may have died as it rolled the root disk back.

    That disk is then damaged until the rollback is repeated. But a rollback loses all
    that a guest has written since, so the actions, newest first, must show no start.
    """
    harmless = {*NEUTRAL, OVERRIDE_ACTION, "resetState", "evacuate", "stop"}
    last = next((name for name in actions if name not in harmless), None)
    reverted = resize.status == "reverted" and resize.at_source
    return reverted and broken_off(resize) and last == "revertResize"
