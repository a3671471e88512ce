"""Sends events as versioned notifications, without ever making their source wait."""

import datetime
import queue
import threading
import time
from typing import Any

import oslo_messaging
from oslo_config import cfg

from nova_uniserver.reporting.events import LOG, Event

#: A minor version adds fields, kinds or facts. Only a major one changes any.
VERSION = "1.0"
#: Events that wait for the broker. When there are more, the newest are dropped.
BACKLOG = 10_000
# Seconds for which a service that stops goes on sending.
_FAREWELL = 2.0


def payload(event: Event, moment: float) -> dict[str, Any]:
    """In the form of Nova's own versioned notifications."""
    when = datetime.datetime.fromtimestamp(moment, datetime.UTC)
    return {
        "nova_object.namespace": "nova_uniserver",
        "nova_object.name": "EventPayload",
        "nova_object.version": VERSION,
        "nova_object.data": {
            "kind": event.kind.value,
            "alert": event.alert,
            "time": f"{when:%Y-%m-%dT%H:%M:%SZ}",
            "sentence": event.sentence,
            "host": event.host,
            "server": event.server,
            "facts": dict(event.facts),
        },
    }


class Notifications:
    def __init__(self, options: cfg.ConfigOpts, topic: str, publisher: str) -> None:
        self._notifier = oslo_messaging.Notifier(
            oslo_messaging.get_notification_transport(options),
            publisher_id=publisher,
            driver="messagingv2",
            topics=[topic],
            retry=-1,
        )
        self._waiting: queue.Queue[tuple[Event, float] | None] = queue.Queue(BACKLOG)
        self._overflowing = False
        self._thread = threading.Thread(
            target=self._send_all, name="uniserver-notifications", daemon=True
        )
        self._thread.start()

    def __call__(self, event: Event) -> None:
        try:
            self._waiting.put_nowait((event, time.time()))
        except queue.Full:
            if not self._overflowing:
                LOG.warning("Notifications are dropped until the broker is back.")
            self._overflowing = True
        else:
            self._overflowing = False

    def close(self) -> None:
        if not self._waiting.full():
            self._waiting.put(None)
            self._thread.join(_FAREWELL)

    def _send_all(self) -> None:
        # The notifier waits for a broker that is away, and logs any other failure.
        while item := self._waiting.get():
            event, moment = item
            send = self._notifier.error if event.alert else self._notifier.info
            send({}, f"uniserver.{event.kind}", payload(event, moment))
