"""Nova's migration records: their kinds, and what each status means.

All lists of statuses are here. Nova has no complete list of its own.
"""

import dataclasses

LIVE, COLD, EVACUATION = "live-migration", "migration", "evacuation"
#: A cold migration is a resize to the same flavor.
RESIZES = (COLD, "resize")
#: The action that begins each kind, where its name differs from the kind's.
ACTIONS = {EVACUATION: "evacuate", COLD: "migrate"}

#: The request has not reached the host that does the work.
ACCEPTED = "accepted"
#: A live migration that its source has taken, and that copies nothing yet.
QUEUED = ("queued", "preparing")
#: In post-copy the guest runs on the destination already.
POST_COPY = "running (post-copy)"
COPYING = ("running", POST_COPY)
#: A resize on its way. An evacuation that a host works on has the first of these too.
RESIZING = ("pre-migrating", "migrating", "post-migrating")
#: A resize that has arrived, and still holds room on its source.
UNCONFIRMED = ("finished", "confirming", "reverting")
#: A resize or an evacuation that may still be looking for a host.
STARTING = (ACCEPTED, RESIZING[0])

#: The server is on its way.
UNDER_WAY = (ACCEPTED, *QUEUED, *COPYING, *RESIZING)
#: The server has moved. After "done", an evacuation's source has yet to clean up.
SUCCEEDED = ("completed", "done", "confirmed")
FAILED = ("error", "failed", "cancelled")
#: The move has ended with the server on its source.
UNDONE = (*FAILED, "reverted")
ENDED = (*SUCCEEDED, *UNDONE)
#: The server has reached the destination, and has not been sent back.
ARRIVED = (*SUCCEEDED, "finished", "confirming")


@dataclasses.dataclass(frozen=True, slots=True)
class Migration:
    """One of Nova's migration records."""

    id: int
    #: It holds the allocation on the source, except in an evacuation.
    uuid: str
    kind: str
    status: str
    source: str | None
    destination: str | None
    server: str = ""
    #: Who has requested it, where that has been read.
    user: str | None = None
    #: The name of the source's provider in placement.
    source_node: str | None = None
    created: float = 0.0
    updated: float = 0.0

    @property
    def unfinished(self) -> bool:
        return self.status not in (*ARRIVED, *UNDONE)
