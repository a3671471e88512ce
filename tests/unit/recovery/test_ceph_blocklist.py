"""The calls of a device that blocklists, against a real cluster."""

import datetime

import pytest

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery.blocklist import Entry, Image
from nova_uniserver.recovery.fencing.agents import AgentFailed
from nova_uniserver.recovery.fencing.blocklist import ceph, librados
from nova_uniserver.recovery.fencing.devices import Devices
from tests import command
from tests.ceph_cluster import MONITOR, POOL, CephCluster
from tests.fence_devices import section
from tools.labcloud.waiting import until

TIMEOUT = 60


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with CephCluster(tmp_path_factory.mktemp("ceph")) as started:
        yield started


@pytest.fixture
def load(tmp_path):
    def load_sections(*sections):
        (path := tmp_path / "devices").write_text("".join(sections))
        return Devices(path)

    return load_sections


@pytest.fixture
def device(cluster, load):
    return lambda address, **more: load(
        cluster.section("a", address, **more)
    ).blocklist("a")


def test_a_watch_expires_with_its_guest_and_a_lock_does_not(cluster, device):
    host, written, unwritten = cluster.host(), cluster.image(), cluster.image()
    guest, own = host.guest(written), (host.address,)
    guest.open(unwritten)
    names = [written, unwritten, f"{POOL}/absent", "absent/absent"]

    def view():
        return ceph.view(device(host.address), names, TIMEOUT)

    seen = view()
    assert (seen.entry, seen.fsid) == (Entry.NONE, cluster.fsid)
    assert seen.monitors == (MONITOR,)
    assert seen.images == {written: Image(own, own), unwritten: Image(own)}
    guest.kill()
    left = {written: Image((), own), unwritten: Image()}
    until(lambda: view().images == left, "the watches to expire", 60)


def test_a_block_stops_old_and_new_clients_of_one_host_until_it_is_lifted(
    cluster, device
):
    host, image, other = cluster.host(), cluster.image(), cluster.image()
    old, neighbour = host.guest(image), cluster.host().guest(other)
    blocker = device(host.address)
    ceph.add(blocker)
    ceph.spread(blocker, [image], TIMEOUT)
    assert not old.can_write(image)
    with pytest.raises(Exception, match="ConnectionShutdown"):
        host.guest(cluster.image())
    assert neighbour.can_write(other)
    assert int(cluster.block_end(host.address)[:4]) > datetime.date.today().year + 50

    assert ceph.remove(blocker)
    assert not ceph.remove(blocker)
    host.guest(cluster.image())


@pytest.mark.parametrize("address", ["198.51.100.7", "2001:db8::7"])
def test_the_entry_of_somebody_else_is_neither_taken_over_nor_lifted(
    cluster, device, address
):
    blocker, spelled = device(address), f"[{address}]" if ":" in address else address
    # librbd adds such an entry for one client when it breaks a lock.
    cluster.operator("add", f"{spelled}:0/4711")
    assert ceph.view(blocker, (), TIMEOUT).entry is Entry.NONE
    ceph.add(blocker)
    assert ceph.view(blocker, (), TIMEOUT).entry is Entry.OURS

    cluster.operator("rm", spelled)
    cluster.operator("add", spelled)
    end = cluster.block_end(spelled)
    assert ceph.view(blocker, (), TIMEOUT).entry is Entry.FOREIGN
    with pytest.raises(AgentFailed):
        ceph.add(blocker)
    with pytest.raises(AgentFailed):
        ceph.spread(blocker, (), TIMEOUT)
    assert not ceph.remove(blocker)
    assert cluster.block_end(spelled) == end


@pytest.mark.parametrize("groups", [1, 8, 37])
def test_each_placement_group_gets_a_request(cluster, groups):
    cluster.command("osd pool create", pool=(pool := f"p{groups}"), pg_num=groups)
    names = librados.objects_in_each_group(groups)
    places = {cluster.command("osd map", pool=pool, object=n)["pgid"] for n in names}
    assert len(places) == len(names) == groups


def test_a_block_has_not_spread_while_a_placement_group_is_down(cluster, device):
    cluster.command("osd pool create", pool="data", pg_num=2)
    pool = f"client.open_ioctx({POOL!r})"
    cluster.admin.run(
        f"rbd.RBD().create({pool}, 'apart', 2**22, old_format=False, data_pool='data')"
    )
    blocker, images = device("198.51.100.8"), [f"{POOL}/apart"]
    # The image's header stays readable.
    for name in ("size", "min_size"):
        cluster.command("osd pool set", pool="data", var=name, val="2")
    ceph.add(blocker)
    with pytest.raises(AgentFailed, match="placement group"):
        ceph.spread(blocker, images, 12)
    cluster.command("osd pool set", pool="data", var="min_size", val="1")
    ceph.spread(blocker, images, TIMEOUT)


def test_the_least_rights_cover_a_clone_but_no_data(cluster, device):
    parent, host = cluster.image().partition("/")[2], cluster.host()
    pool = f"client.open_ioctx({POOL!r})"
    cluster.admin.run(f"rbd.Image({pool}, {parent!r}).create_snap('s')")
    cluster.admin.run(f"rbd.Image({pool}, {parent!r}).protect_snap('s')")
    cluster.admin.run(f"rbd.RBD().clone({pool}, {parent!r}, 's', {pool}, 'clone')")
    host.guest(clone := f"{POOL}/clone")
    lockers = {clone: Image((host.address,), (host.address,))}
    assert ceph.view(device(host.address), [clone], TIMEOUT).images == lockers
    # Cinder leaves a deleted volume that has clones in the trash.
    cluster.admin.run(f"rbd.RBD().trash_move({pool}, {parent!r}, 0)")
    assert ceph.view(device(host.address), [clone], TIMEOUT).images == lockers
    with pytest.raises(Exception, match="Permission"):
        cluster.login("fence").run(
            f"rbd.Image({pool}, 'clone', read_only=True).read(0, 4)"
        )


def test_nova_on_a_blocklisted_host_reads_the_fsid_and_fails_as_in_an_outage(
    cluster, device
):
    pytest.importorskip("nova.storage.rbd_utils")
    host = cluster.host()
    ceph.add(device(host.address))
    program = f"""
from nova.storage import rbd_utils
from nova_uniserver.compute.evacuation import outages
driver = rbd_utils.RBDDriver({POOL!r}, "nova", {cluster.conf!r})
try:
    driver.cleanup_volumes(lambda name: False)
except Exception as error:
    print(driver.get_fsid(), outages.explains(error, ()))
"""
    assert host.python(program) == f"{cluster.fsid} True"


def test_missing_rights_are_found_without_a_change(cluster, device):
    address, image = "198.51.100.9", cluster.image()
    before = cluster.command("osd dump")["blocklist"]
    ceph.check_rights(device(address), TIMEOUT)
    # "profile rbd" could add a block, and could not lift it.
    with pytest.raises(AgentFailed):
        ceph.check_rights(device(address, user="nova"), TIMEOUT)
    assert (
        ceph.view(device(address, user="blind"), [image], TIMEOUT).images[image].error
    )
    assert cluster.command("osd dump")["blocklist"] == before


def test_fence_status_shows_the_entry_and_no_power(cluster, device, tmp_path):
    ceph.add(device("198.51.100.21"))
    cluster.operator("add", "198.51.100.22")
    sections = [cluster.section(f"h{n}", f"198.51.100.2{n}") for n in range(3)]
    sections.append(cluster.section("h3", "198.51.100.23", user="nobody"))
    (devices := tmp_path / "all").write_text("".join(sections))
    config = tmp_path / "nova.conf"
    config.write_text(f"[uniserver_fencing]\ndevices_file = {devices}\n")
    rows = command.run("fence", "status", "--config-file", config).result
    assert {row["power"] for row in rows} == {"unknown"}
    *entries, broken = (row["devices"]["ceph"] for row in rows)
    assert entries == [Entry.NONE, Entry.OURS, Entry.FOREIGN]
    assert broken.startswith("unknown (")


def blocker(name="a ceph", **settings):
    settings = {"ip": "192.0.2.7", "user": "fence", **settings}
    return section(name, "ceph_blocklist", **settings)


@pytest.mark.parametrize(
    ("cause", "sections"),
    [
        ("ip is not set", [blocker(ip="")]),
        ("user is not set", [blocker(user="")]),
        *(
            ("ip must be", [blocker(ip=each)])
            for each in ("a.example", "192.0.2.0/24", "0.0.0.0", "::1,::2", "::1 # x")
        ),
        ("plug is no setting", [blocker(plug=7)]),
        ("last level", [blocker(), section("a bmc", "true")]),
        ("last level", [blocker(), blocker("a second", ip="192.0.2.8")]),
        ("of its own", [section("a bmc", "true", level=1), blocker(level=1)]),
        ("same device", [blocker(), blocker("b ceph", user="other")]),
    ],
)
def test_a_section_that_would_mislead_is_refused(load, cause, sections):
    with pytest.raises(BadInput, match=cause):
        load(*sections)


def test_trust_outlasts_a_new_login_but_not_a_new_address_or_cluster(load):
    def fingerprint(**settings):
        return load(blocker(**settings)).blocklist("a").fingerprint

    same = fingerprint(user="client.new", keyring="/k", conf="/etc/ceph/ceph.conf")
    assert fingerprint() == same
    assert len({same, fingerprint(ip="192.0.2.8"), fingerprint(conf="/other")}) == 3
