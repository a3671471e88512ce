"""Hosts lose their storage, and keep their heartbeats."""

import contextlib
import socket
import threading

import pytest

from nova_uniserver import clock
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.compat import compute, threads
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health.storage import Disk
from nova_uniserver.recovery.fencing import agents
from nova_uniserver.reporting.events import Kind
from tests.functional.commands.test_incidents import await_report
from tests.functional.recovery.shared_storage import SharedStorage, report

TIMEOUT = 3
QUICK = {"uniserver_storage": {"probe_interval": 0.3, "storage_timeout": TIMEOUT}}


@pytest.fixture
def storage(open_cluster, monkeypatch):
    storage = SharedStorage(monkeypatch)
    yield storage
    storage.restore()


@pytest.fixture
def start(open_cluster, storage):
    def start(hosts="abc"):
        cluster = open_cluster(0, QUICK)
        for name in hosts:
            cluster.add(name, storage.options(name))
        return cluster

    return start


@pytest.fixture
def monitor():
    """Greets like a Ceph monitor while its event is set, and else hangs up."""
    up = threading.Event()
    up.set()

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller:
                    caller.sendall(b"ceph v027" if up.is_set() else b"")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        yield up, Disk("vda", pool="volumes", monitors=frozenset([address]))


def await_path(cluster, host, path):
    def published():
        return cluster.stats(host)["uniserver_storage"] == path

    wait_until(published, f"the storage of {host} to be {path}")


def with_trait(cluster):
    api = PlacementApi(cluster.admin.access)
    known = api.traits(marks.STORAGE_LOST)
    return set(api.providers(marks.STORAGE_LOST).values()) if known else set()


def while_reporting(cluster, hosts, condition):
    wait_until(lambda: report(cluster, *hosts) or condition(), "it", 60)


def outlast_the_timeout(cluster, hosts):
    end = clock.monotonic() + 2 * TIMEOUT
    while_reporting(cluster, hosts, lambda: clock.monotonic() > end)


def test_a_loss_is_published_while_novas_report_holds_the_lock(start, storage):
    cluster, holding = start("ab"), threading.Event()
    storage.cut("a")

    @compute.with_the_trackers_lock
    def hang():
        holding.set()
        wait_until(lambda: not storage.cut_off, "the store")

    threading.Thread(target=hang).start()
    assert holding.wait(30)
    await_path(cluster, "a", "lost")
    wait_until(lambda: with_trait(cluster) == {"a"}, "the trait")
    cluster.await_event(Kind.STORAGE_LOST, host="a", reason="store_lost")

    storage.restore()
    await_path(cluster, "a", "ok")
    wait_until(lambda: not with_trait(cluster), "the trait to go")
    cluster.await_event(Kind.RECOVERED, host="a", reason="store_lost")


@pytest.mark.skipif(not threads.green(), reason="a native thread hangs alone")
def test_under_eventlet_novas_report_keeps_off_a_store_that_hangs(start, storage):
    cluster = start("a")
    driver = cluster.machines["a"].manager.driver
    assert driver.get_available_resource("a")
    storage.cut("a")
    with pytest.raises(Unreachable):
        driver.get_available_resource("a")


def test_a_host_without_its_store_gets_no_servers(start, storage):
    cluster = start("ab")
    storage.cut("a")
    await_path(cluster, "a", "lost")
    assert {cluster.host(cluster.boot(each)) for each in (0, 0, 3)} == {"b"}
    storage.cut("b")
    await_path(cluster, "b", "lost")
    assert cluster.refuses(0)
    assert cluster.events_of(Kind.REFUSED, reason="storage_rule")


def test_a_host_that_boots_while_its_store_hangs_gets_no_servers(start, storage):
    cluster = start("a")
    cluster.stop(cluster.machines["a"])
    storage.cut("a")
    cluster.start(cluster.machines["a"], storage.options("a"))
    assert cluster.stats("a")["uniserver_storage"] == "lost"
    assert cluster.refuses(0)


def test_a_host_that_boots_without_the_mount_gets_no_servers(start, storage):
    cluster = start("a")
    storage.unmounted.add("a")
    for _ in range(2):
        cluster.restart("a", storage.options("a"), reboot=True)
        assert cluster.stats("a")["uniserver_storage"] == "lost"
    assert cluster.refuses(0)

    cluster.machines["a"].manager.agent.reset()
    await_path(cluster, "a", "ok")
    cluster.restart("a", storage.options("a"))
    cluster.boot(0)


def test_stuck_guests_are_recovered_once_others_reach_the_store(
    start, storage, monkeypatch
):
    def lose_power(*args):
        # A pretend machine's service would outlive its power.
        cluster.silence("a")
        switch_off(*args)

    cluster, switch_off = start(), agents.switch_off
    monkeypatch.setattr(agents, "switch_off", lose_power)
    server = cluster.boot(3, host="a")
    cluster.watch()
    storage.cut("a")
    cluster.await_event(Kind.STORAGE_LOST, host="a", reason="store_not_proven")
    cluster.assert_untouched(server)

    while_reporting(cluster, "bc", lambda: cluster.machines["a"].bmc.fences)
    cluster.await_evacuation(server)
    assert cluster.fences() == {"a": 1}
    incident = await_report(cluster, "a", lambda found: found["recovered"])
    assert incident["failure"] == "storage_lost, died"
    assert incident["servers"][0]["down"] == incident["began"]


@pytest.mark.parametrize("code", ["guests_not_stuck", "guests_working"])
def test_a_host_is_not_fenced_while_its_guests_can_work(start, storage, code):
    cluster = start("ab")
    servers = cluster.fill("a", 3, 3)
    if code == "guests_working":
        storage.disks[servers[0]] = (Disk("vda", file="/local/disk"),)
    else:
        storage.idle.update(servers)
    cluster.watch()
    storage.cut("a")
    while_reporting(
        cluster, "b", lambda: cluster.events_of(Kind.STORAGE_LOST, reason=code)
    )
    outlast_the_timeout(cluster, "b")
    cluster.assert_untouched(*servers)


def test_nobody_is_fenced_if_most_hosts_lose_the_store(start, storage):
    cluster = start()
    servers = [cluster.boot(3, host=each) for each in "ab"]
    cluster.watch()
    storage.cut("a", "b")
    cluster.await_event(Kind.STORAGE_LOST, reason="many_lost_store")
    outlast_the_timeout(cluster, "c")
    cluster.assert_untouched(*servers)


def test_an_evacuation_goes_on_as_soon_as_a_host_regains_the_store(start, storage):
    cluster, slow = start(), {"retry_interval": 900, "max_retry_interval": 900}
    server = cluster.boot(3, host="a")
    cluster.watch({"uniserver_evacuation": slow})
    storage.cut("b", "c")
    wait_until(lambda: with_trait(cluster) == {"b", "c"}, "the traits")
    cluster.die("a")
    cluster.await_event(Kind.STRANDED, server=server, reason="no_valid_host")
    storage.restore()
    cluster.await_evacuation(server)


def test_only_a_guest_that_qemu_alone_has_paused_is_resumed(start, storage):
    cluster = start("a")
    plain, owners, moved = cluster.fill("a", 3, 3, 3)
    storage.cut("a")
    await_path(cluster, "a", "lost")
    storage.paused.update([plain, owners, moved])
    cluster.admin.act(owners, "pause")
    cluster.await_server(owners, "PAUSED")
    cluster.edit(moved, host="elsewhere")
    assert not storage.resumed

    storage.restore()
    cluster.await_event(Kind.RESUMED, server=plain, reason="store_back")
    cluster.await_event(Kind.WAITING, server=owners, reason="not_meant_to_run")
    cluster.await_event(Kind.WAITING, server=moved, reason="may_run_elsewhere")
    assert storage.resumed == [plain]


def test_a_guest_is_paused_again_if_its_owner_asks_meanwhile(start, storage):
    cluster = start("a")
    server = cluster.boot(3)
    libvirt = cluster.machines["a"].manager.storage.libvirt
    resume = libvirt.resume
    libvirt.resume = lambda s: cluster.edit(s, vm_state="paused") or resume(s)
    storage.paused.add(server)
    cluster.await_event(Kind.RESUMED, server=server)
    wait_until(lambda: not storage.resumed, "the guest to be paused again")


def test_the_drain_waits_while_its_host_has_lost_the_store(start, storage):
    cluster = start("ab")
    server = cluster.boot(3, host="a")
    storage.cut("a")
    wait_until(lambda: with_trait(cluster), "the trait")
    cluster.start_drains()
    cluster.make_unreliable("a")
    cluster.await_event(Kind.WAITING, server=server, reason="host_storage_lost")
    assert not cluster.migrations(server)
    storage.restore()
    assert cluster.await_move(server) == "b"


def test_the_commands_show_a_lost_store(start, storage):
    cluster = start("ab")
    cluster.boot(3, host="b")
    storage.cut("b")

    def shown():
        return [
            (row["host"], row["storage"]) for row in cluster.command("host", "list")[1]
        ]

    wanted = [("b", "lost shared; guests stuck"), ("a", "ok")]
    wait_until(lambda: shown() == wanted, "the list")


def test_replaced_monitors_are_no_loss_and_hold_nothing_up(start, storage, monitor):
    up, volume = monitor
    storage.unmounted.add("a")
    cluster = start("a")
    storage.disks[server := cluster.boot(3)] = (volume,)
    watch = cluster.machines["a"].manager.storage
    wait_until(lambda: watch.status()[1].reached, "a probe")
    up.clear()
    since = clock.monotonic()
    wait_until(lambda: watch.answered_since(server, since), "the monitors' end")
    storage.paused.add(server)
    cluster.await_event(Kind.RESUMED, server=server)
    assert not cluster.events_of(Kind.STORAGE_LOST)


def test_a_lost_cluster_holds_up_only_the_servers_that_use_it(start, storage, monitor):
    up, volume = monitor
    storage.unmounted.add("a")
    cluster = start("a")
    storage.disks[user := cluster.boot(3)] = (volume,)
    storage.disks[other := cluster.boot(3)] = (Disk("vda", file="/local/disk"),)
    watch = cluster.machines["a"].manager.storage
    wait_until(lambda: watch.status()[1].reached, "a probe")
    up.clear()
    storage.cut("a")
    await_path(cluster, "a", "volumes lost")

    now = clock.monotonic()
    assert watch.fails_for(user)
    assert not watch.answered_since(user, now)
    assert not watch.fails_for(other)
    assert watch.answered_since(other, now)


def test_a_host_remembers_the_lost_cluster_of_its_volumes(start, storage, monitor):
    (up, volume), cluster = monitor, start("")
    storage.unmounted.update("ab")
    for name in "ab":
        cluster.add(name, storage.options(name))
        storage.disks[server := cluster.boot(3, host=name)] = (volume,)
        watch = cluster.machines[name].manager.storage
        wait_until(lambda watch=watch: watch.status()[1].reached, "a probe")
    up.clear()
    storage.cut("a", "b")
    await_path(cluster, "b", "volumes lost")
    assert not cluster.machines["b"].manager.storage.lost
    assert cluster.refuses(0, host="b")

    cluster.delete(server)
    cluster.restart("b", storage.options("b"), reboot=True)
    assert cluster.stats("b")["uniserver_storage"] == "volumes lost"

    await_path(cluster, "a", "volumes lost")
    cluster.boot(0)
    up.set()
    await_path(cluster, "b", "ok")
