"""Prints notifications until one names a failing part. Takes a nova.conf and a host.

The queue also holds the notifications of earlier tests.
"""

import json
import os
import sys
import threading

import oslo_messaging
from oslo_config import cfg


class Endpoint:
    def info(self, context, publisher, event_type, payload, metadata):
        print(json.dumps([publisher, event_type, payload]), flush=True)
        if event_type == "uniserver.failing_part" and publisher.endswith(sys.argv[2]):
            os._exit(0)

    error = info


cfg.CONF([f"--config-file={sys.argv[1]}"])
oslo_messaging.get_notification_listener(
    oslo_messaging.get_notification_transport(cfg.CONF),
    [oslo_messaging.Target(topic="uniserver_notifications")],
    [Endpoint()],
    executor="threading",
).start()
threading.Event().wait(240)
os._exit(1)
