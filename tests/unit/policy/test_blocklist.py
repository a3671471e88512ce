"""When a host is blocklisted, for which servers that counts, and when it is lifted."""

import itertools

import pytest

from nova_uniserver.policy.recovery import blocklist
from nova_uniserver.policy.recovery.blocklist import CephView, Disk, Entry, Guest, Image

OWN, PEER, STRANGER = "192.0.2.7", "192.0.2.8", "192.0.2.99"
ROOT = Disk("root", ("vms/root",), frozenset({"fsid"}))
SHARED = Disk("volume", ("vms/root",), frozenset({"192.0.2.1"}), multiattach=True)


def view(image, entry=Entry.NONE):
    return CephView(OWN, entry, "fsid", ("192.0.2.1",), {"vms/root": image})


@pytest.mark.parametrize(
    ("disks", "image", "code"),
    [
        ([ROOT], Image(), None),
        ([ROOT], Image(lockers=(OWN,)), None),
        # A mirror's daemon, and the lock of a host from which the server has come.
        ([ROOT], Image((STRANGER,), (OWN,)), None),
        ([ROOT], Image(lockers=(PEER,)), None),
        ([SHARED], Image((PEER,)), None),
        ([SHARED], Image((STRANGER,)), "disk_in_use"),
        ([ROOT], Image((PEER,), (PEER,)), "disk_in_use"),
        ([ROOT], Image(lockers=(STRANGER,)), "disk_in_use"),
        ([ROOT], Image(error="no right"), "disks_unknown"),
        ([ROOT, Disk("local")], Image(), "disk_not_blocklisted"),
        ([ROOT._replace(cluster=frozenset())], Image(lockers=(OWN,)), None),
        ([ROOT._replace(cluster=frozenset())], Image(), "disk_not_blocklisted"),
        ([ROOT._replace(images=("vms/x",))], Image(), "disk_not_blocklisted"),
        ([ROOT._replace(cluster=frozenset("x"))], Image(), "disk_not_blocklisted"),
    ],
)
def test_a_block_counts_only_if_it_covers_each_disk(disks, image, code):
    found = blocklist.obstacle(Guest(True, disks), view(image), [PEER])
    assert (found and found.code) == code


def test_disks_that_are_not_known_are_not_covered():
    found = blocklist.obstacle(Guest(True, error="Cinder is down"), view(Image()), ())
    assert found.code == "disks_unknown"


@pytest.mark.parametrize(
    ("guests", "image", "entry", "allowed"),
    [
        ([Guest(True, [ROOT])], Image(lockers=(OWN,)), Entry.NONE, True),
        ([Guest(True, [ROOT]), Guest(True, [Disk("")])], Image(), Entry.NONE, True),
        ([Guest(True, [ROOT])], Image((OWN,), (OWN,)), Entry.NONE, False),
        ([Guest(True, [ROOT])], Image(), Entry.FOREIGN, False),
        # Two hosts have exchanged their addresses.
        ([Guest(True, [ROOT])], Image(lockers=(PEER,)), Entry.NONE, False),
        # Without a running guest, it means nothing that there is no watch.
        ([Guest(False, [ROOT])], Image(), Entry.NONE, False),
        ([Guest(True, [Disk("local")])], Image(), Entry.NONE, False),
        ([], Image(), Entry.NONE, False),
        ([], Image(), Entry.OURS, True),
    ],
)
def test_a_block_needs_expired_watches_and_a_server_to_save(
    guests, image, entry, allowed
):
    assert (blocklist.refusal(guests, view(image, entry), [PEER]) is None) == allowed


@pytest.mark.parametrize(
    ("disk", "image", "proof"),
    [
        (ROOT, Image((OWN, STRANGER)), True),
        (ROOT, Image((PEER,)), False),
        (ROOT, Image(lockers=(OWN,)), None),
        (SHARED, Image((OWN, PEER)), None),
    ],
)
def test_only_a_watch_of_an_unshared_disk_proves_an_address(disk, image, proof):
    assert blocklist.proves_address([Guest(True, [disk])], view(image)) is proof


def test_a_block_stays_while_a_server_may_have_left_and_an_old_guest_may_run():
    names = ("relied_on", "forced_down", "no_guests", "replaced")
    kept = {
        facts
        for facts in itertools.product([0, 1], repeat=4)
        if not blocklist.reason_to_lift(**dict(zip(names, facts, strict=True)))
    }
    assert kept == {(1, 0, 0, 0), (0, 1, 0, 0), (1, 1, 0, 0)}
