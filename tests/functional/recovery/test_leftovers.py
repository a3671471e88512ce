"""A move breaks off, and its server still ends with one attachment and one binding."""

import threading

import oslo_messaging
import pytest
from cinderclient import exceptions as cinder_errors
from nova import context, exception, objects
from nova.compute import rpcapi
from nova.compute.manager import ComputeManager

from nova_uniserver.cloud import records
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.compute.manager import UniServerComputeManager
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.recovery.repair.attachments import LeftoverAttachments
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor
from nova_uniserver.reporting.loop import Loop
from nova_uniserver.reporting.outage import Outage
from tests.functional import releases
from tests.functional.backends import Backends, mappings
from tests.functional.machine import MachineDriver

pytestmark = releases.CLAIMS


@pytest.fixture
def backends(monkeypatch):
    return Backends(monkeypatch)


@pytest.fixture
def site(open_site, backends):
    return backends.serve(open_site(2))


@pytest.fixture
def server(site, backends):
    return backends.boot(host="a")


def sweeper(site, dry_run=False):
    api = ComputeApi(site.admin.access)
    return LeftoverAttachments(api, Executor("The recovery service", dry_run), 0.3)


def keep_sweeping(site):
    """Run only that part of the recovery service which deletes attachments."""
    loop = Loop(
        "sweep", sweeper(site).run, Outage("The test", "sweep", reason="sweep"), 0.3
    )
    loop.start()
    site._stack.callback(loop.join, 10)
    site._stack.callback(loop.stop)


def once_before(monkeypatch, owner, name, action):
    """Return an event that is set once the action has preceded the first call."""
    original, done = getattr(owner, name), threading.Event()

    def preceded(*args, **more):
        if not done.is_set():
            action()
            done.set()
        return original(*args, **more)

    monkeypatch.setattr(owner, name, preceded)
    return done


def begin_endless_migration(site, server):
    site.machines["a"].restless.add(server)
    site.live_migrate(server)
    wait_until(lambda: server in site.machines["a"].copying, "the copy")


def move_to(site, server, host):
    site.live_migrate(server)
    wait_until(lambda: site.host(server) == host, "the migration")
    wait_until(lambda: site.statuses(server)[-1] == "completed", "its end")


@pytest.mark.parametrize("got_through", [False, True])
def test_the_source_is_killed_during_the_copy(
    site, backends, server, monkeypatch, got_through
):
    source, disconnected = site.machines["a"], []
    begin_endless_migration(site, server)
    site.stop(source, cleanly=False)
    assert len(backends.cinder.of(server)) == 2
    if got_through:
        site.machines["b"].guests[server] = source.guests.pop(server)

    def disconnect(driver, context, instance, disks):
        (disk,) = disks["block_device_mapping"]
        disconnected.append(disk["connection_info"]["data"]["host"])

    monkeypatch.setattr(MachineDriver, "post_live_migration", disconnect)
    site.start(source)
    keep_sweeping(site)
    backends.await_only_on(server, "b" if got_through else "a")
    assert disconnected == (["a"] if got_through else [])


def test_the_source_gives_up_while_the_destination_prepares(
    site, backends, server, monkeypatch
):
    """The destination's late writes must not outlast the source's repair."""
    begun, go, ended = (threading.Event() for _ in range(3))
    once_before(
        monkeypatch,
        ComputeManager,
        "pre_live_migration",
        lambda: (begun.set(), go.wait(60)),
    )
    prepare, call = (
        UniServerComputeManager.pre_live_migration,
        rpcapi.ComputeAPI.pre_live_migration,
    )

    def noting_the_end(*args, **more):
        try:
            prepare(*args, **more)
        finally:
            ended.set()

    def call_in_vain(*args):
        with pytest.raises(exception.MigrationError):
            call(*args)

    def time_out(*args):
        threading.Thread(target=call_in_vain, args=args).start()
        begun.wait(60)
        raise oslo_messaging.MessagingTimeout("no reply")

    monkeypatch.setattr(UniServerComputeManager, "pre_live_migration", noting_the_end)
    monkeypatch.setattr(rpcapi.ComputeAPI, "pre_live_migration", time_out)
    site.live_migrate(server)
    site.await_status(server, "failed")
    go.set()
    assert ended.wait(60)
    backends.await_only_on(server, "a")


def test_somebody_marks_it_as_failed_while_the_destination_prepares(
    site, backends, server, monkeypatch
):
    """The source does not look at the status, and must not go on without a volume."""

    def mark():
        move = records.newest_migration(context.get_admin_context(), server)
        move.status = "error"
        move.save()

    marked = once_before(monkeypatch, MachineDriver, "pre_live_migration", mark)
    site.live_migrate(server)
    assert marked.wait(60)
    backends.await_only_on(server, "a")


def test_the_claim_of_an_earlier_move_does_not_fail_a_migration(
    site, backends, server, monkeypatch
):
    admin = context.get_admin_context()
    instance = records.instance(admin, server)
    instance.migration_context = objects.MigrationContext(
        instance_uuid=server, migration_id=-1
    )
    instance.save()
    prepare = ComputeManager.pre_live_migration

    def audit_and_prepare(manager, *args, **more):
        manager.update_available_resource(admin)
        return prepare(manager, *args, **more)

    monkeypatch.setattr(ComputeManager, "pre_live_migration", audit_and_prepare)
    move_to(site, server, "b")
    backends.await_only_on(server, "b")


@pytest.mark.parametrize(
    "error", [None, cinder_errors.ClientException(503)], ids=["refused", "503"]
)
def test_cinder_is_down_during_a_rollback(site, backends, server, error):
    begin_endless_migration(site, server)
    backends.cinder.go_down(error)
    site.machines["a"].end_migration(server, completed=False)
    site.await_status(server, "cancelled")
    assert site.admin.await_idle(server)["status"] == "ACTIVE"
    assert ("a", "attached", True) in backends.state(server)["attachments"]
    keep_sweeping(site)
    site.await_event(Kind.FAULT, reason="sweep")
    backends.cinder.come_back()
    backends.await_only_on(server, "a")


def test_neutron_is_down_during_an_operators_rollback(site, backends, server):
    begin_endless_migration(site, server)
    backends.neutron.outage.set()
    site.machines["a"].end_migration(server, completed=False)
    site.await_event(Kind.FAULT, reason="reconcile", host="a")
    assert backends.state(server)["migrating_to"] == "b"
    # The successor of a killed service goes on.
    site.restart("a", cleanly=False)
    backends.neutron.outage.clear()
    wait_until(lambda: not backends.state(server)["migrating_to"], "the repair")
    # Nova has put the running server into ERROR, and the migration was not ours.
    site.admin.act(server, "os-resetState", {"state": "active"})
    backends.await_only_on(server, "a")


@pytest.mark.parametrize("service", ["cinder", "neutron"])
@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (ComputeManager, "check_can_live_migrate_source"),
        (ComputeManager, "pre_live_migration"),
        (MachineDriver, "pre_live_migration"),
        (ComputeManager, "_post_live_migration"),
        (MachineDriver, "post_live_migration_at_destination"),
    ],
)
def test_a_drain_finishes_after_an_outage(
    site, backends, server, monkeypatch, service, owner, step
):
    cinder, neutron = backends.cinder, backends.neutron
    begin = cinder.go_down if service == "cinder" else neutron.outage.set
    begun = once_before(monkeypatch, owner, step, begin)
    site.start_drains()
    site.make_unreliable("a")
    assert begun.wait(60)
    wait_until(
        lambda: (
            {"error", "failed", "completed"} & set(site.statuses(server))
            or site.events_of(Kind.STRANDED, reason="repair_failed")
        ),
        "the outage to take effect",
    )
    cinder.come_back()
    neutron.outage.clear()
    backends.await_only_on(server, "b")
    site.await_true_allocations()


def test_the_destination_takes_over_only_once_its_bindings_are_active(
    site, backends, server, monkeypatch
):
    tries, found = [], []

    def as_neutron_comes_back(*args):
        """After an error such as 503, Nova returns without having done anything."""
        tries.append(args)
        if len(tries) == 1:
            raise ConnectionError("Neutron is down")

    def note():
        found.append(backends.neutron.bindings(backends.port)["b"])

    monkeypatch.setattr(
        releases.NETWORK_API, "migrate_instance_start", as_neutron_comes_back
    )
    once_before(monkeypatch, ComputeManager, "post_live_migration_at_destination", note)
    site.start_drains()
    site.make_unreliable("a")
    backends.await_only_on(server, "b")
    assert found == ["ACTIVE"]


def test_the_ports_are_never_plugged_on_the_first_try(
    site, backends, server, monkeypatch
):
    call, tries = rpcapi.ComputeAPI.pre_live_migration, []

    def without_the_event(*args):
        tries.append(answer := call(*args))
        if len(tries) == 1:
            raise exception.VirtualInterfacePlugException("no network-vif-plugged")
        return answer

    monkeypatch.setattr(rpcapi.ComputeAPI, "pre_live_migration", without_the_event)
    site.start_drains()
    site.make_unreliable("a")
    backends.await_only_on(server, "b")
    assert site.statuses(server)[0] == "failed"


@pytest.mark.parametrize("status", ["attaching", "attached"])
def test_a_drain_passes_a_dead_destinations_attachment_without_a_sweep(
    site, backends, server, status, monkeypatch
):
    monkeypatch.setattr(LeftoverAttachments, "run", lambda _: None)
    backends.cinder.leave(server, "b", status)
    site.start_drains()
    site.make_unreliable("a")
    backends.await_only_on(server, "b")
    assert site.statuses(server) == ["completed"]


def test_a_cold_migration_passes_a_leftover_attachment(site, backends, server):
    backends.cinder.leave(server, "b")
    site.admin.act(server, "migrate")
    site.await_server(server, "VERIFY_RESIZE")
    assert backends.state(server)["attachments"] == [("b", "attached", True)]


def test_a_port_that_was_switched_too_early_comes_back(site, backends, server):
    """Nova activates the destination's binding on an event of libvirt's."""
    begin_endless_migration(site, server)
    backends.neutron.fixture.activate_port_binding(backends.port, "b")
    site.machines["a"].end_migration(server, completed=False)
    backends.await_only_on(server, "a")


def test_the_source_dies_and_the_server_is_evacuated_to_the_destination(
    open_cluster, backends
):
    cluster = backends.serve(open_cluster(2))
    server = backends.boot(host="a")
    cluster.watch()
    begin_endless_migration(cluster, server)
    cluster.die("a")
    assert cluster.await_evacuation(server) == "b"
    cluster.machines["a"].guests.clear()
    backends.await_only_on(server, "b")
    assert cluster.evacuations(server) == 1


def test_nothing_of_a_migration_under_way_is_touched(site, backends, server):
    begin_endless_migration(site, server)
    # Without its task, only the migration's record shows that the server moves.
    site.admin.act(server, "os-resetState", {"state": "active"})
    before, manager = backends.state(server), site.machines["a"].manager
    sweeper(site).run()
    assert manager.reconciler.run()
    assert backends.state(server) == before
    assert (len(before["attachments"]), len(before["bindings"])) == (2, 2)


def test_a_late_check_leaves_the_bindings_of_a_migration_under_way(
    site, backends, server, monkeypatch
):
    check, requests = UniServerComputeManager.check_can_live_migrate_source, []

    def noted(*args, **more):
        requests.append(lambda: check(*args, **more))
        return check(*args, **more)

    monkeypatch.setattr(UniServerComputeManager, "check_can_live_migrate_source", noted)
    begin_endless_migration(site, server)
    requests[0]()
    assert len(backends.state(server)["bindings"]) == 2


def test_an_attachment_that_shares_the_guests_export_is_kept(site, backends, server):
    move_to(site, server, "b")
    twin, far = (backends.cinder.leave(server, host) for host in "ba")
    sweeper(site, dry_run=True).run()
    assert len(backends.cinder.of(server)) == 3
    sweeper(site).run()
    assert far not in backends.cinder.attachments
    assert backends.state(server)["exports"] == {"b"}
    assert site.events_of(
        Kind.LEFTOVERS, twin, reason="attachment_in_doubt", server=server
    )


def test_another_servers_attachment_of_the_volume_is_kept(site, backends, server):
    volume = mappings(server)[0].volume_id
    other = backends.cinder._create(volume, "another server", {"host": "c"})["id"]
    backends.cinder._complete(other)
    stale = backends.cinder.leave(server, "d")
    move_to(site, server, "b")
    sweeper(site).run()
    assert stale not in backends.cinder.attachments
    assert other in backends.cinder.attachments


def test_an_idle_server_costs_no_more_calls(site, backends, server):
    sweep = sweeper(site)
    sweep.run()
    assert "GET" not in backends.cinder.calls
    move_to(site, server, "b")
    sweep.run()
    managers = [each.manager for each in site.machines.values()]
    wait_until(
        lambda: not any(each.reconciler.is_due(server) for each in managers),
        "the checks",
    )
    site.admin.act(server, "lock")

    def calls():
        # Nova's API lists the ports for each server that it shows.
        bindings = backends.neutron.calls.count("list_port_bindings")
        return len(backends.cinder.calls), bindings

    before = calls()
    assert all(before)
    sweep.run()
    assert not any(each.reconciler.run() for each in managers)
    assert calls() == before
