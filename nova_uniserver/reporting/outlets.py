"""Connects a service's events to the outlets that are switched on."""

import contextlib
import importlib.util
from collections.abc import Iterator

from oslo_config import cfg

from nova_uniserver.conf.reporting import GROUP
from nova_uniserver.exception import BadInput
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.gauges import GaugeStore

# The most processes of each service on one machine. Each takes the next free port.
_PORTS = {"compute": 1, "recovery": 8, "scheduler": 256}


def check(options: cfg.ConfigOpts) -> None:
    """Refuse to start with an outlet whose package is missing."""
    if options[GROUP].metrics and not importlib.util.find_spec("prometheus_client"):
        raise BadInput(f"[{GROUP}] metrics: needs the package prometheus-client")


def connect(
    options: cfg.ConfigOpts, service: str, host: str, gauges: GaugeStore | None = None
) -> contextlib.ExitStack:
    """Open the outlets of one worker. One that fails leaves the service running."""

    @contextlib.contextmanager
    def report_failure(job: str, reason: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            who = f"The {service} service on {host}"
            sentence = f"{who} cannot {job} until its restart: {error}"
            events.emit(Kind.FAULT, sentence, reason=reason)

    stack, group = contextlib.ExitStack(), options[GROUP]
    if group.notifications:
        with report_failure("send notifications", reason="notifications"):
            from nova_uniserver.reporting.notifications import Notifications

            publisher = f"nova-uniserver-{service}:{host}"
            sender = Notifications(options, group.notification_topic, publisher)
            stack.callback(sender.close)
            stack.enter_context(events.listening(sender))
    if group.metrics:
        with report_failure("serve metrics", reason="metrics"):
            from nova_uniserver.reporting.metrics import Metrics

            metrics = Metrics(service, gauges)
            first = group[f"{service}_metrics_port"]
            metrics.serve(group.metrics_address, range(first, first + _PORTS[service]))
            stack.callback(metrics.close)
            stack.enter_context(events.listening(metrics))
    return stack
