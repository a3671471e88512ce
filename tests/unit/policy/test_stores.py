import pytest

from nova_uniserver.policy.scheduling.stores import Match, match

OLD = "rbd:vms"
EAST = "rbd:vms@11111111-1111-4111-8111-11111111111a"
WEST = "rbd:vms@22222222-2222-4222-8222-222222222222"
OTHER_POOL = "rbd:fast@22222222-2222-4222-8222-222222222222"
UNKNOWN = "rbd:vms@unknown-node1"


@pytest.mark.parametrize(
    ("one", "other", "published", "expected"),
    [
        ("nfs", "nfs", [], Match.PROVEN),
        ("nfs", "other", [], Match.NONE),
        ("", "", [], Match.NONE),
        (EAST, "", [], Match.NONE),
        (EAST, EAST, [WEST], Match.PROVEN),
        (EAST, EAST[:-1] + "A", [], Match.PROVEN),
        (EAST, WEST, [], Match.NONE),
        (WEST, OTHER_POOL, [], Match.NONE),
        (OLD, OLD, [EAST], Match.ASSUMED),
        (OLD, EAST, [OLD, EAST, OTHER_POOL], Match.ASSUMED),
        (OLD, EAST, [WEST], Match.NONE),
        (OLD, OLD, [EAST, WEST], Match.NONE),
        (UNKNOWN, OLD, [], Match.NONE),
        (UNKNOWN, EAST, [], Match.NONE),
    ],
)
def test_two_stores_match_both_ways(one, other, published, expected):
    assert match(one, other, published) is match(other, one, published) is expected
