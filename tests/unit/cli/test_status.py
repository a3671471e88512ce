"""What the recovery service's report proves, and that the status fits one screen."""

from unittest import mock

import pytest

from nova_uniserver.cli import status
from nova_uniserver.cloud import codec
from nova_uniserver.cloud.marks import FORMAT, published_settings
from nova_uniserver.cloud.marks.aggregate import FLEET, Marks, RecoveryReport, Until
from nova_uniserver.policy.reasons import Reason
from nova_uniserver.recovery.report import Reporter
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.gauges import Gauge, GaugeStore
from nova_uniserver.status import summary
from nova_uniserver.status.pauses import Pause
from nova_uniserver.status.summary import FleetSummary, HostTrouble
from tests import command

NOW = 10_000
ODD = "\x1b[2J\n" + "x" * 200


def marks(report, pauses=None, **more):
    return Marks(pauses or {}, {}, {}, {}, {}, report=report, read_at=NOW, **more)


@pytest.mark.parametrize(
    ("report", "state", "stopped"),
    [
        (RecoveryReport(NOW - 20), "paused", False),
        (RecoveryReport(NOW, stalled=("holds",)), "impaired", False),
        (RecoveryReport(NOW, stalled=("watch",)), "impaired", True),
        (RecoveryReport(NOW, trouble="too many hosts are silent"), "impaired", True),
        (RecoveryReport(NOW - 50), "silent", True),
        (RecoveryReport(NOW + 3600), "silent", True),
        (None, "silent", True),
    ],
)
def test_a_pause_hides_no_fault(report, state, stopped):
    found = summary.recovery_status(marks(report, {FLEET: Until(NOW + 1)}))
    assert (found.state, found.stopped) == (state, stopped)
    assert found.works == (state == "paused")


def test_a_release_that_does_not_report_is_not_known_to_work():
    own = published_settings.Publication("recovery", "ctl", NOW - 10, {})
    found = summary.recovery_status(
        marks(None, settings=published_settings.changes({}, own))
    )
    assert (found.state, found.works) == ("unknown", False)


def test_a_report_fits_nova_keeps_the_vital_loops_and_is_not_repeated():
    store, loops = mock.Mock(), {f"loop-{n}": True for n in range(40)} | {"watch": True}
    parts = store, mock.Mock(snapshot=None), Executor("", False), GaugeStore()
    reporter = Reporter(*parts, lambda: True, lambda: loops, lambda: 7, True, 1)
    with mock.patch("socket.gethostname", lambda: "h" * 255):
        reporter.run()
        reporter.run()
    (((_, _, report),),) = (each.args for each in store.write.call_args_list)
    assert len(codec.encode(report, format=FORMAT)) <= 255
    assert report.stalled[0] == "watch"


def test_gauges_that_are_not_renewed_keep_their_values_and_are_stale():
    store = GaugeStore()
    store.expect("new")
    store.publish("old", [Gauge.single("servers_down", "", 2)], -1)
    store.publish("fresh", [], 60)
    down, stale = (each.values for each in store.read())
    assert (down, stale) == ({(): 2}, {("new",): 1, ("old",): 1, ("fresh",): 0})


def test_a_thousand_hosts_in_every_trouble_fit_one_screen():
    hosts = [f"compute-{n}.rack.example.org" for n in range(1000)]
    found = FleetSummary(
        summary.recovery_status(marks(RecoveryReport(NOW, ODD, ODD))),
        len(hosts),
        dict.fromkeys(HostTrouble, hosts[:100]),
        *(30_000, 30_000, None),
        [Pause(each, NOW, ODD, ODD) for each in hosts],
        dict.fromkeys(hosts, ODD),
        {each: Reason("local_disk", f"{n % 9}{ODD}") for n, each in enumerate(hosts)},
        [ODD] * 5,
    )
    with (
        mock.patch.object(status.Status, "overview"),
        mock.patch.object(summary, "read", return_value=found),
    ):
        table, full = command.run("status", form="table"), command.run("status")
    lines = table.stdout.splitlines()
    assert len(lines) <= 24
    assert all(len(each) <= 100 and each.isprintable() for each in lines)
    assert all(f"100 {each}" in table.stdout for each in HostTrouble)
    assert list(full.result["unrecoverable"]) == hosts
    assert (table.status, full.status) == (1, 1)
