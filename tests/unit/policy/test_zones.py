import pytest

from nova_uniserver.policy.recovery import zones
from nova_uniserver.policy.recovery.zones import ZoneLoss, ZoneServer
from nova_uniserver.policy.scheduling import refusals

FSID, OTHER = (f"{digit * 8}-0000-0000-0000-{digit * 12}" for digit in "12")
PLAIN = ZoneServer(pinned=False, has_volumes=False, on_volumes=False)
ON_VOLUMES = PLAIN._replace(has_volumes=True, on_volumes=True)
PINNED = PLAIN._replace(pinned=True)
IN_ITS_ZONE = refusals.by_placement(zone=True, traits=True, checked=False)
NO_ROOM = refusals.by_placement(zone=False, traits=False, checked=False)


def codes(servers, groups, ties):
    return {s: why.code for s, why in zones.obstacles(servers, groups, ties).items()}


@pytest.mark.parametrize(
    ("store", "others", "tied"),
    [
        ("nfs-1", {"", "nfs-1"}, False),
        ("nfs-1", {"", "nfs-2"}, True),
        (f"rbd:vms@{FSID}", {f"rbd:vms@{OTHER}"}, True),
        (f"rbd:vms@{FSID}", {"rbd:vms"}, False),
        # A local disk is an obstacle of its own.
        ("", {"nfs-1"}, False),
    ],
)
def test_a_store_ties_unless_another_zone_sees_it(store, others, tied):
    assert zones.loss(store, others, zoned_volumes=False).store is tied


@pytest.mark.parametrize(
    ("server", "ties", "code"),
    [
        (PLAIN, ZoneLoss(volumes=True), None),
        (ON_VOLUMES, ZoneLoss(store=True), None),
        (PINNED, ZoneLoss(store=True), "store_in_zone"),
        (ON_VOLUMES, ZoneLoss(volumes=True), "volumes_in_zone"),
        (ON_VOLUMES._replace(refusal=refusals.ZONE), ZoneLoss(), "volumes_in_zone"),
        (PLAIN._replace(pinned=None, refusal=NO_ROOM), ZoneLoss(), None),
        (
            PLAIN._replace(pinned=None, refusal=IN_ITS_ZONE),
            ZoneLoss(),
            "pinned_to_zone",
        ),
        # It has been unpinned since that refusal.
        (PLAIN._replace(refusal=IN_ITS_ZONE), ZoneLoss(), None),
    ],
)
def test_a_servers_own_tie(server, ties, code):
    assert codes({"s": server}, {}, ties).get("s") == code


@pytest.mark.parametrize(
    ("stopped", "refusal", "code"),
    [
        (False, "", "group_in_zone"),
        (True, "", None),
        (True, refusals.GROUP_NEEDS, "group_in_zone"),
    ],
)
def test_a_member_stays_with_a_pinned_one_that_would_follow_it(stopped, refusal, code):
    servers = {
        "pinned": PINNED._replace(stopped=stopped),
        "member": PLAIN._replace(refusal=refusal),
        "of another group": PLAIN,
        "of no group": PLAIN,
    }
    groups = {"pinned": "g", "member": "g", "of another group": "h"}
    expected = {"pinned": "pinned_to_zone"} | ({"member": code} if code else {})
    assert codes(servers, groups, ZoneLoss()) == expected
