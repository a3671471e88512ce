import json
import re
import socket
import textwrap
import threading
import urllib.request
from pathlib import Path

import oslo_messaging
import pytest
from prometheus_client import parser

from nova_uniserver import conf
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compute.health import state_events
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.policy.scheduling.placement import HostStatus
from nova_uniserver.reporting import events, notifications, outlets
from nova_uniserver.reporting.events import ALERTS, Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.gauges import Gauge, GaugeStore
from nova_uniserver.reporting.text import printable

ROOT = Path(__file__).parents[3]
ODD = 'A1"} 1\nup{x="\\\x1b[2J'


def options(tmp_path, **values):
    lines = "".join(f"{name} = {value}\n" for name, value in values.items())
    path = tmp_path / "nova.conf"
    path.write_text(
        f"[DEFAULT]\ntransport_url = fake:/\n[uniserver_reporting]\n{lines}"
    )
    return conf.load([str(path)])


def announce(state=State.UNRELIABLE, part="DIMM_A1"):
    reason = f"it had an uncorrected error (memory {part!r})"
    state_events.report(
        Executor("Host node7", dry_run=False, host="node7"),
        None,
        HostSummary(HostStatus(state), 0, reason, part, None, 10),
        Cause.UNCORRECTED,
        Path("margins.json"),
    )


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def scrape(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as answer:
        families = parser.text_string_to_metric_families(answer.read().decode())
    return {
        (each.name, *(each.labels[key] for key in sorted(each.labels)))
        for family in families
        for each in family.samples
        if each.value == 1
    }


def test_both_are_off_by_default(tmp_path):
    threads = threading.active_count()
    with outlets.connect(options(tmp_path), "compute", "a"):
        assert threading.active_count() <= threads


def test_metrics_follow_the_events_and_keep_names_as_text(tmp_path, port):
    with outlets.connect(
        options(tmp_path, metrics=True, compute_metrics_port=port), "compute", "a"
    ):
        announce(part=ODD)
        assert scrape(port) == {
            ("uniserver_events_total", "false", "state", "compute"),
            ("uniserver_events_total", "true", "failing_part", "compute"),
            ("uniserver_host_state", "node7", "unreliable"),
            ("uniserver_host_failing_part", "node7", ODD),
        }
        announce(State.RELIABLE, "")
        gauges = {each for each in scrape(port) if each[0] != "uniserver_events_total"}
        assert gauges == {("uniserver_host_state", "node7", "reliable")}


def test_a_port_that_is_taken_is_an_alert_and_no_crash(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        events.listening((told := []).append),
    ):
        busy = options(
            tmp_path, metrics=True, compute_metrics_port=taken.getsockname()[1]
        )
        outlets.connect(busy, "compute", "a").close()
    assert [(each.kind, each.reason) for each in told] == [(Kind.FAULT, "metrics")]


def test_a_broker_that_is_down_blocks_nothing_and_gets_the_backlog(
    tmp_path, monkeypatch
):
    entered, back, done, sent = (
        threading.Event(),
        threading.Event(),
        threading.Event(),
        [],
    )

    def send(notifier, context, event_type, payload):
        entered.set()
        back.wait(60)
        sent.append(payload["nova_object.data"]["sentence"])
        if len(sent) == 3:
            done.set()

    monkeypatch.setattr(oslo_messaging.Notifier, "info", send)
    monkeypatch.setattr(notifications, "BACKLOG", 2)
    with outlets.connect(options(tmp_path, notifications=True), "compute", "a"):
        for number in range(9):
            events.emit(Kind.WAITING, str(number), reason="no_room")
            assert entered.wait(60)
        assert not sent
        back.set()
        assert done.wait(60)
    assert sent == ["0.", "1.", "2."]


def test_the_manuals_samples_are_what_is_sent():
    with events.listening((told := []).append):
        announce()
    page = (ROOT / "docs/reference/notifications.rst").read_text()
    blocks = re.findall(r"code-block:: json\n\n((?:    .*\n)+)", page)
    samples = [json.loads(textwrap.dedent(each)) for each in blocks]
    assert [(s["event_type"], s["payload"]) for s in samples] == [
        (f"uniserver.{each.kind}", notifications.payload(each, 1706745600))
        for each in told
    ]


def test_each_kind_is_in_the_manual_and_each_alert_has_a_rule():
    page = (ROOT / "docs/operator/events.rst").read_text()
    assert [kind for kind in Kind if f"\n``{kind}``" not in page] == []
    rules = (ROOT / "etc/nova/nova-uniserver-alerts.yml").read_text()
    counted = {
        k for each in re.findall(r'kind=~"(.*?)"', rules) for k in each.split("|")
    }
    # These two have a gauge.
    assert counted | {Kind.BLIND, Kind.FAILING_PART} == ALERTS


def test_a_name_cannot_start_a_log_line_or_move_the_cursor():
    with events.listening((told := []).append):
        events.emit(Kind.STRANDED, f"Host {ODD} %s waits", reason="no_room")
    assert told[0].sentence.isprintable()


def test_stored_gauges_are_served_with_a_users_text_as_one_label(tmp_path):
    store = GaugeStore()
    store.publish("fleet", [Gauge("pause", "A pause.", ["reason"], {(ODD,): 7})], 60)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    chosen = options(tmp_path, metrics=True, recovery_metrics_port=port)
    with outlets.connect(chosen, "recovery", "ctl", store):
        text = urllib.request.urlopen(f"http://127.0.0.1:{port}/").read().decode()
    found = {f.name: f.samples for f in parser.text_string_to_metric_families(text)}
    (pause,), (stale,) = found["uniserver_pause"], found["uniserver_gauges_stale"]
    assert (pause.labels, pause.value) == ({"reason": printable(ODD)}, 7)
    assert (stale.labels, stale.value) == ({"group": "fleet"}, 0)
