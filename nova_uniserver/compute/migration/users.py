"""Tells the recovery service's requests from those of others, without a credential.

That service creates a resource class for its user before it moves any server.
"""

from http import HTTPStatus
from typing import Any

from nova_uniserver.cloud import marks
from nova_uniserver.exception import Unreachable
from nova_uniserver.reporting import events

# The first microversion of placement with resource classes.
_VERSION = "1.2"


class RecoveryUsers:
    def __init__(self, placement: Any) -> None:
        """Take Nova's own client for placement."""
        self._placement = placement
        #: It only grows, so that a migration of ours stays ours through an outage.
        self._classes: set[str] = set()

    def __contains__(self, user: str | None) -> bool:
        """Return whether a recovery service uses this user. Never raise."""
        if not user:
            return False
        name = marks.user_class(user)
        if name not in self._classes:
            try:
                if self._get(f"/resource_classes/{name}"):
                    self._classes.add(name)
            except Unreachable as error:
                events.LOG.warning("Cannot tell whose user %s is: %s", user, error)
        return name in self._classes

    def refresh(self) -> None:
        """Learn all users in advance, at the start and at each change of state."""
        found = self._get("/resource_classes").get("resource_classes", ())
        self._classes.update(each["name"] for each in found)

    def _get(self, path: str) -> Any:
        """Return placement's answer, which is empty if there is no such class."""
        try:
            answer = self._placement.get(path, version=_VERSION)
            if answer.status_code == HTTPStatus.NOT_FOUND:
                return {}
            answer.raise_for_status()
            return answer.json()
        except Exception as error:
            raise Unreachable(f"placement: {error}") from error
