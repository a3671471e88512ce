"""The note in a victim's list of actions that says which account pays for it.

The note is the traceback of the action's only event, which Nova shows only to admins.
Even there the project is a digest, which differs from one action to the next.
"""

import dataclasses
import hashlib

from nova_uniserver.cloud import codec, marks
from nova_uniserver.policy.scheduling.budget import Account, EvictionCause


@dataclasses.dataclass(frozen=True)
class _Note:
    cause: EvictionCause = EvictionCause.REQUEST
    project: str = ""


def encode(account: Account, request: str) -> str:
    """Return the note for the action that has this request ID."""
    project = _digest(account.project, request) if account.project else ""
    return codec.encode(_Note(account.cause, project), format=marks.FORMAT)


def decode(note: str | None, request: str, project: str = "") -> Account:
    """Return the account in a note. It names a project only if it is the given one.

    An action without a readable note counts as another project's request.
    """
    try:
        found = codec.salvage(_Note(), codec.parse(note or ""))
    except codec.Unreadable:
        found = _Note()
    own = found.project == _digest(project, request)
    return Account(found.cause, project if own else "")


def _digest(project: str, request: str) -> str:
    return hashlib.sha256(f"{request} {project}".encode()).hexdigest()[:32]
