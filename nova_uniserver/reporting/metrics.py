"""Serves Prometheus metrics: those that follow the events, and stored gauges."""

import errno
import threading
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import GaugeMetricFamily

from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting.events import ALERTS, Event, Kind
from nova_uniserver.reporting.gauges import GaugeStore
from nova_uniserver.reporting.text import printable


class _StoredGauges:
    def __init__(self, store: GaugeStore) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, text, labels, values in self._store.read():
            family = GaugeMetricFamily(f"uniserver_{name}", text, labels=labels)
            for names, value in values.items():
                family.add_metric(list(map(printable, names)), value)
            yield family


class Metrics:
    def __init__(self, service: str, gauges: GaugeStore | None = None) -> None:
        self.registry = registry = prometheus_client.CollectorRegistry()
        self._service, self._lock = service, threading.Lock()

        def gauge(name: str, text: str, *labels: str) -> prometheus_client.Gauge:
            return prometheus_client.Gauge(
                f"uniserver_{name}", text, labels, registry=registry
            )

        self._events = prometheus_client.Counter(
            "uniserver_events",
            "Events since this process started.",
            ["service", "kind", "alert"],
            registry=registry,
        )
        self._state = gauge("host_state", "1 for the host's state.", "host", "state")
        self._drill = gauge("host_drill", "1 while its state is a drill.", "host")
        self._blind = gauge("host_blind", "1 while its memory is unwatched.", "host")
        self._extended = gauge("host_extended_margins", "1 at those margins.", "host")
        self._part = gauge(
            "host_failing_part", "1 for the part behind its state.", "host", "part"
        )
        self._condition = gauge(
            "host_condition",
            "1 while a part has the condition.",
            *("host", "component", "part", "condition", "failing"),
        )
        self._active = gauge(
            "recovery_active", "1 for the active recovery service.", "service"
        )
        if gauges:
            registry.register(_StoredGauges(gauges))
        # Prometheus sees no increase in a series that begins above zero.
        for kind in Kind:
            self._count(kind, 0)

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._count(event.kind, 1)
            if event.kind is Kind.ROLE:
                self._active.labels(self._service).set(event.facts["role"] == "active")
            elif event.host:
                self._follow_host(event.host, event)

    def serve(self, address: str, ports: range) -> None:
        """Serve the metrics on the first of these ports that is free."""
        for port in ports:
            try:
                self._server, _ = prometheus_client.start_http_server(
                    port, address, self.registry
                )
            except OSError as error:
                if error.errno != errno.EADDRINUSE or port == ports[-1]:
                    raise
            else:
                return

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _count(self, kind: Kind, amount: int) -> None:
        alert = "true" if kind in ALERTS else "false"
        self._events.labels(self._service, kind.value, alert).inc(amount)

    def _follow_host(self, host: str, event: Event) -> None:
        facts = event.facts
        if "margins" in facts:
            self._extended.labels(host).set(facts["margins"] == Margins.EXTENDED)
        if event.kind in (Kind.BLIND, Kind.SIGHTED):
            self._blind.labels(host).set(event.kind is Kind.BLIND)
        if event.kind is Kind.STATE:
            self._blind.labels(host).inc(0)
            self._drill.labels(host).set("drill" in facts)
            for state in State:
                self._state.labels(host, state.value).set(facts["state"] == state)
        if event.kind is Kind.CONDITION:
            names = (facts.get(each, "") for each in ("component", "part", "condition"))
            labels = host, *names, facts.get("failing", "false")
            self._condition.labels(*labels).set(1)
            if "holds" not in facts:
                self._condition.remove(*labels)
        if event.kind in (Kind.STATE, Kind.FAILING_PART):
            self._part.clear()
            if "part" in facts:
                self._part.labels(host, facts["part"]).set(1)
