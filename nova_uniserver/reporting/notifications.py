"""Sends events as versioned notifications, without ever making their source wait."""

import dataclasses
import datetime
import math
import queue
import threading
from typing import Any

import oslo_messaging
from oslo_config import cfg
from oslo_versionedobjects import base, exception, fields

from nova_uniserver import clock
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import LOG, Describer, Event, Kind, ServerFacts

#: Events that wait for the broker. When there are more, the newest are dropped.
BACKLOG = 10_000
# Seconds for which a service that stops goes on sending.
_FLUSH_TIME = 2.0
# Seconds for which no server is looked up after a failure, which may take a timeout.
_LOOKUP_PAUSE = 30.0
# The servers whose facts are remembered for an outage.
_REMEMBERED = 10_000
# After these the server is at its destination.
_ARRIVALS = (Kind.MIGRATED, Kind.EVACUATED)
_Item = tuple[Event, float, Describer | None]


# Not registered: a process has one registry, and in Nova's services it is Nova's.
@base.VersionedObjectRegistry.objectify
class EventPayload(base.VersionedObject):
    """An event, in the form of Nova's own versioned notifications."""

    OBJ_SERIAL_NAMESPACE = "nova_object"
    OBJ_PROJECT_NAMESPACE = "nova_uniserver"
    # A minor version adds fields, kinds or facts. Only a major one changes any.
    # 1.1 adds reason, and the facts about a server.
    VERSION = "1.1"

    fields = {  # noqa: RUF012
        "kind": fields.StringField(),
        "alert": fields.BooleanField(),
        "time": fields.DateTimeField(),
        "sentence": fields.StringField(),
        "host": fields.StringField(nullable=True),
        "server": fields.StringField(nullable=True),
        "facts": fields.DictOfStringsField(),
        "reason": fields.StringField(),
    }

    def obj_make_compatible(self, primitive: Any, target_version: str) -> None:
        if target_version == "1.0":
            primitive.pop("reason", None)

    @classmethod
    def obj_class_from_name(cls, objname: str, objver: str) -> type["EventPayload"]:
        """Return this class for any payload of version 1, without the registry."""
        if objname != cls.obj_name() or not objver.startswith("1."):
            raise exception.UnsupportedObjectError(objtype=f"{objname} {objver}")
        return cls


def payload(event: Event, moment: float) -> dict[str, Any]:
    """Return the payload of an event's notification."""
    when = datetime.datetime.fromtimestamp(moment, datetime.UTC)
    made = EventPayload(**vars(event), alert=event.alert, time=when)
    # Or the envelope would list the changed fields.
    made.obj_reset_changes()
    return dict(made.obj_to_primitive())


class ServerLookup:
    """Adds the project, the priority and the destination to an event about a server."""

    def __init__(self) -> None:
        self._known: dict[str, ServerFacts] = {}
        self._not_before = -math.inf

    def completed(self, event: Event, describe: Describer | None) -> Event:
        """Return the event with these facts. One that is not known is empty."""
        if not event.server:
            return event
        found = self._look_up(event.server, describe) or self._known.get(event.server)
        facts = {
            "project": found.project if found else "",
            "priority": str(found.priority) if found else "",
            "destination": _destination(event, found.host if found else None) or "",
        }
        return dataclasses.replace(event, facts=facts | dict(event.facts))

    def _look_up(self, server: str, describe: Describer | None) -> ServerFacts | None:
        if not describe or clock.monotonic() < self._not_before:
            return None
        try:
            found = describe(server)
        except Exception as error:
            LOG.warning(
                "Cannot look up server %s for a notification: %s", server, error
            )
            self._not_before = clock.monotonic() + _LOOKUP_PAUSE
            return None
        if found:
            if len(self._known) >= _REMEMBERED:
                del self._known[next(iter(self._known))]
            self._known[server] = found._replace(host=None)
        return found


def _destination(event: Event, present_host: str | None) -> str | None:
    if event.kind is Kind.MADE_ROOM:
        return event.host
    if event.kind is Kind.RESTARTED:
        return event.host or present_host
    arrived = event.kind in _ARRIVALS and present_host != event.host
    return present_host if arrived else None


class Notifications:
    def __init__(self, options: cfg.ConfigOpts, topic: str, publisher: str) -> None:
        self._notifier = oslo_messaging.Notifier(
            oslo_messaging.get_notification_transport(options),
            publisher_id=publisher,
            driver="messagingv2",
            topics=[topic],
            retry=-1,
        )
        self._waiting: queue.Queue[_Item | None] = queue.Queue(BACKLOG)
        self._lookup = ServerLookup()
        self._overflowing = False
        self._thread = threading.Thread(
            target=self._send_all, name="uniserver-notifications", daemon=True
        )
        self._thread.start()

    def __call__(self, event: Event) -> None:
        try:
            self._waiting.put_nowait((event, clock.now(), events.describer()))
        except queue.Full:
            if not self._overflowing:
                LOG.warning("Notifications are dropped until the broker is back.")
            self._overflowing = True
        else:
            self._overflowing = False

    def close(self) -> None:
        if not self._waiting.full():
            self._waiting.put(None)
            self._thread.join(_FLUSH_TIME)

    def _send_all(self) -> None:
        # The notifier waits for a broker that is down, and logs any other failure.
        while item := self._waiting.get():
            event, moment, describe = item
            event = self._lookup.completed(event, describe)
            send = self._notifier.error if event.alert else self._notifier.info
            send({}, f"uniserver.{event.kind}", payload(event, moment))
