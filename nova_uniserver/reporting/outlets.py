"""Connects a service's events to the outlets that are switched on."""

import contextlib
import importlib.util
from collections.abc import Iterator

from oslo_config import cfg

from nova_uniserver.conf.reporting import GROUP
from nova_uniserver.exception import BadInput
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind

# The most processes of each service on one machine. Each takes the next free port.
_PORTS = {"compute": 1, "recovery": 8, "scheduler": 256}


def check(options: cfg.ConfigOpts) -> None:
    if options[GROUP].metrics and not importlib.util.find_spec("prometheus_client"):
        raise BadInput(f"[{GROUP}] metrics: needs the package prometheus-client")


def connect(options: cfg.ConfigOpts, service: str, host: str) -> contextlib.ExitStack:
    """Call it in each worker. An outlet that fails leaves the service running."""
    stack = contextlib.ExitStack()
    if options[GROUP].notifications:
        with _tolerated("send notifications", service, host):
            _notify(stack, options, f"nova-uniserver-{service}:{host}")
    if options[GROUP].metrics:
        with _tolerated("serve metrics", service, host):
            _measure(stack, options, service)
    return stack


def _notify(stack: contextlib.ExitStack, options: cfg.ConfigOpts, who: str) -> None:
    from nova_uniserver.reporting.notifications import Notifications

    outlet = Notifications(options, options[GROUP].notification_topic, who)
    stack.callback(outlet.close)
    stack.enter_context(events.listening(outlet))


def _measure(
    stack: contextlib.ExitStack, options: cfg.ConfigOpts, service: str
) -> None:
    from nova_uniserver.reporting.metrics import Metrics

    outlet, first = Metrics(service), options[GROUP][f"{service}_metrics_port"]
    outlet.serve(options[GROUP].metrics_address, range(first, first + _PORTS[service]))
    stack.callback(outlet.close)
    stack.enter_context(events.listening(outlet))


@contextlib.contextmanager
def _tolerated(job: str, service: str, host: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        events.emit(
            Kind.FAULT,
            f"The {service} service on {host} cannot {job} until its restart: {error}",
        )
