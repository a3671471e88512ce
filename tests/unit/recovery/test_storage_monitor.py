"""The verdict on hosts that have lost a store, on default settings."""

import dataclasses
import json
import types

import pytest

from nova_uniserver import clock, conf
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.marks import host_summary
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.health.storage import GuestVerdict, LostStore, StorageReport
from nova_uniserver.policy.recovery.guards import WatchedHost
from nova_uniserver.policy.scheduling.placement import HostStatus
from nova_uniserver.recovery.detection import storage as detection
from nova_uniserver.reporting import events
from nova_uniserver.reporting.executor import Executor


@dataclasses.dataclass
class Host:
    store: str = "ceph"
    #: When it has lost its store.
    lost: float | None = None
    guests: GuestVerdict = GuestVerdict.STUCK
    #: When its reports have stopped.
    frozen: float | None = None
    stock: bool = False
    dry_run: bool = False
    late: bool = False
    cell_down: bool = False
    forced_down: bool = False
    rack: str | None = None
    #: Nova's diagnostics show that its guests complete requests.
    busy: bool = False

    def cpu_info(self, now):
        now = min(self.frozen or now, now)
        report = StorageReport(reached={self.store: now // 60})
        if self.lost:
            loss = LostStore(self.store, self.lost)
            report = StorageReport((loss,), self.guests, examined=now // 30)
        status = HostStatus(dry_run=self.dry_run)
        summary = host_summary.HostSummary(status, storage=report)
        return {} if self.stock else json.loads(host_summary.attach(None, summary))


class Cloud:
    """Stands in for the compute API, placement and the heartbeats."""

    def __init__(self, **options):
        self.now, self.calls, self.alerts, self.down = 6000.0, 0, [], False
        self.hosts = {name: Host() for name in "abcdef"}
        settings = dataclasses.replace(conf.storage.settings(conf.load()), **options)
        executor = Executor("It", False)
        self.monitor = detection.StorageMonitor(self, self, self, executor, settings)

    @property
    def snapshot(self):
        watched = {n: WatchedHost(n, 0, h.rack) for n, h in self.hosts.items()}
        return types.SimpleNamespace(hosts=watched, services=self.hosts)

    def late(self, host):
        return self.hosts[host].late

    def traits(self, prefix, in_use):
        self.calls += 1
        if self.down:
            raise Unreachable("placement")
        return {prefix} if any(each.lost for each in self.hosts.values()) else set()

    def providers(self, trait):
        self.calls += 1
        lost = trait == marks.STORAGE_LOST
        return {n: n for n, each in self.hosts.items() if bool(each.lost) == lost}

    def servers_on(self, host):
        return [types.SimpleNamespace(id=host, running=True)]

    def call(self, method, path):
        self.calls += 1
        host = self.hosts[name := path.split("/")[2]]
        if host.cell_down:
            raise Refused(500, "its cell is down")
        if path.endswith("diagnostics"):
            return {"disk_details": [{"write_requests": self.now * host.busy}]}
        view = {"service": {"host": name}, "cpu_info": host.cpu_info(self.now)}
        return {"hypervisor": view}

    def lose(self, names, **more):
        for name in names:
            self.hosts[name] = Host(lost=self.now, **more)

    def run(self, seconds):
        """Return all hosts that were to be recovered at any time."""
        end, named = self.now + seconds, set()
        with events.listening(lambda event: self.alerts.append(event.reason)):
            while self.now < end:
                pause = self.monitor.run()
                named.update(self.monitor.lost_hosts())
                self.now += pause
        return named


@pytest.fixture
def open_cloud(monkeypatch):
    def at_once(target, **_):
        return types.SimpleNamespace(start=target)

    def start(**options):
        cloud = Cloud(**options)
        monkeypatch.setattr(clock, "monotonic", lambda: cloud.now)
        monkeypatch.setattr(
            detection, "threading", types.SimpleNamespace(Thread=at_once)
        )
        return cloud

    return start


@pytest.fixture
def cloud(open_cloud):
    return open_cloud()


def test_a_healthy_fleet_costs_one_call_in_ten_seconds(cloud):
    assert not cloud.run(600)
    assert (cloud.calls, cloud.alerts) == (60, [])


def test_a_host_is_recovered_after_the_timeout_by_our_own_clock(cloud):
    cloud.hosts["a"].lost = 1.0
    assert not cloud.run(180)
    assert cloud.run(10) == {"a"}
    assert cloud.monitor.lost_hosts()["a"].code == "storage_lost"
    assert cloud.monitor.still_lost("a")
    assert cloud.alerts == ["store_lost"]


@pytest.mark.parametrize(
    "change",
    [
        {"stock": True},
        {"dry_run": True},
        {"late": True},
        {"store": "another"},
        {"frozen": 6050},
        {"frozen": 6070},
    ],
    ids=str,
)
def test_these_hosts_prove_nothing_about_the_store(cloud, change):
    cloud.hosts = {name: Host(**change) for name in "bcd"}
    cloud.lose("a")
    assert not cloud.run(900)
    assert cloud.alerts == ["store_lost", "store_not_proven"]


def test_a_proof_expires(cloud):
    cloud.lose("a")
    assert cloud.run(200)
    for name in "bcdef":
        cloud.hosts[name].frozen = cloud.now
    cloud.run(200)
    assert not cloud.monitor.lost_hosts()


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"guests": GuestVerdict.WORKING}, "guests_working"),
        ({"guests": GuestVerdict.UNKNOWN}, "guests_not_stuck"),
        ({"frozen": 6040}, "storage_report_stale"),
        # Another host has forged its report.
        ({"busy": True}, "guests_not_stuck"),
    ],
)
def test_a_host_is_left_alone_without_evidence_on_its_guests(cloud, change, code):
    cloud.lose("a", **change)
    assert not cloud.run(900)
    assert cloud.alerts == ["store_lost", code]


def test_guests_must_stay_stuck(cloud):
    cloud.lose("a", guests=GuestVerdict.UNKNOWN)
    cloud.run(300)
    cloud.hosts["a"].guests = GuestVerdict.STUCK
    assert not cloud.run(60)
    assert cloud.run(10)


def test_a_host_in_a_dry_run_is_left_alone(cloud):
    cloud.lose("a", dry_run=True)
    assert not cloud.run(900)


def test_recovery_can_be_switched_off(open_cloud):
    cloud = open_cloud(recover_hosts=False)
    cloud.lose("a")
    assert not cloud.run(900)
    assert "storage_recovery_off" in cloud.alerts


def test_each_new_loss_starts_the_timeout_anew(cloud):
    for _ in range(5):
        cloud.lose("a")
        assert not cloud.run(170)


def test_many_lost_hosts_only_alert(cloud):
    cloud.lose("abc")
    assert not cloud.run(900)
    assert cloud.alerts == ["many_lost_store"]


def test_the_last_host_to_reconnect_gets_the_whole_timeout(cloud):
    cloud.lose("abc")
    cloud.run(900)
    cloud.hosts |= {"b": Host(), "c": Host()}
    assert not cloud.run(170)
    assert cloud.run(10) == {"a"}


def test_lost_hosts_must_not_outnumber_the_witnesses(cloud):
    cloud.hosts = {"c": Host()}
    cloud.lose("ab")
    assert not cloud.run(900)
    assert cloud.alerts == ["many_lost_store"]


def test_each_lost_host_needs_a_witness_of_its_own(cloud):
    cloud.hosts = {"c": Host(), "d": Host(frozen=1)}
    cloud.lose("ab")
    assert not cloud.run(300)
    assert "store_not_proven" in cloud.alerts


def test_a_rack_that_loses_its_store_is_not_fenced(cloud):
    cloud.lose("abc", rack="1")
    assert not cloud.run(900)
    assert "many_lost_store" in cloud.alerts


@pytest.mark.parametrize(("unread", "recovered"), [("a", {"d"}), ("abc", set())])
def test_lost_hosts_that_cannot_be_read_matter_only_if_many(cloud, unread, recovered):
    cloud.lose(unread, cell_down=True)
    cloud.lose("d")
    assert cloud.run(200) == recovered


def test_fenced_hosts_do_not_count(cloud):
    cloud.lose("abc", forced_down=True)
    cloud.lose("d")
    assert cloud.run(200) == {"d"}


def test_the_report_from_before_a_fence_raises_no_alert_after_the_release(cloud):
    cloud.lose("a", frozen=cloud.now)
    for cloud.hosts["a"].forced_down in (False, True, False):
        cloud.run(30)
    assert cloud.alerts == ["store_lost"]
    cloud.hosts["a"].frozen = None
    cloud.run(30)
    assert cloud.alerts == ["store_lost"] * 2


def test_a_large_outage_costs_few_calls_and_fences_nobody(cloud):
    for n in range(300):
        cloud.lose([f"lost{n}"], rack="1")
    assert not cloud.run(300)
    assert cloud.calls / 30 < 80


def test_witnesses_are_found_in_a_large_fleet(cloud):
    cloud.hosts = {f"east{n}": Host("another") for n in range(2000)}
    cloud.hosts["west2"] = Host()
    cloud.lose(["west1"])
    assert cloud.run(190) == {"west1"}


def test_a_stale_round_names_nobody_and_voids_the_evidence(cloud):
    cloud.lose("a")
    assert cloud.run(200)
    cloud.now += 30
    assert not cloud.monitor.lost_hosts()
    assert not cloud.monitor.still_lost("a")
    assert not cloud.run(180)


@pytest.mark.parametrize(
    "change",
    [
        lambda cloud: cloud.hosts.update(a=Host()),
        lambda cloud: cloud.lose("a"),
        lambda cloud: cloud.lose("bcd"),
        lambda cloud: setattr(cloud.hosts["a"], "guests", GuestVerdict.WORKING),
        lambda cloud: setattr(cloud, "down", True),
    ],
)
def test_the_last_check_sees_what_has_changed_since_the_round(cloud, change):
    cloud.lose("a")
    cloud.run(200)
    change(cloud)
    assert "a" in cloud.monitor.lost_hosts()
    assert not cloud.monitor.still_lost("a")
