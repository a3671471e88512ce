import dataclasses

import pytest

from nova_uniserver.policy.recovery.restore import Requester, ServerAction
from nova_uniserver.policy.repair import snapshots
from nova_uniserver.policy.repair.snapshots import SnapshotCase

OURS = ServerAction("shelve", Requester.US, 0)
BACK = SnapshotCase("active", None, True, [OURS], unshelved=False, complete=True)


def after(name, by=Requester.SOMEONE):
    return {"actions": [ServerAction(name, by, 1), OURS]}


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({}, "shelve_failed"),
        (after("resetState", Requester.US), "only_disk"),
        ({"state": "error", "complete": False}, "shelve_failed"),
        ({"state": "deleted"}, "server_deleted"),
        ({"state": "deleted", "base_of": "copy"}, "snapshot_in_use"),
        ({"records_resets": False}, "only_disk"),
        ({"state": None}, "server_unknown"),
        ({**after("delete"), "state": None}, "server_unknown"),
        ({**after("delete"), "state": "error"}, "only_disk"),
        (
            {"state": "shelved_offloaded", "unshelved": True},
            "server_unshelved",
        ),
        ({"state": None, "actions": []}, "server_unknown"),
        (
            {"actions": [ServerAction("shelve", Requester.SOMEONE, 0)]},
            "server_unknown",
        ),
        ({"task": "shelving", "complete": False}, "busy"),
        ({"state": "shelved"}, "only_disk"),
        ({"state": "shelved_offloaded", "complete": False}, "only_disk"),
        ({"state": "soft-delete"}, "only_disk"),
        ({"state": "error"}, "only_disk"),
        ({"on_a_host": False}, "only_disk"),
        (after("unshelve", Requester.US), "only_disk"),
        (after("shelveOffload", Requester.US), "only_disk"),
        (after("resetState"), "only_disk"),
        (after("rebuild"), "only_disk"),
    ],
)
def test_a_snapshot_goes_only_on_evidence(changes, code):
    found = snapshots.judge(dataclasses.replace(BACK, **changes))
    assert found.code == code
    kept = ("only_disk", "busy", "server_unknown", "snapshot_in_use")
    assert (found in snapshots.UNNEEDED) is (code not in kept)


def test_only_an_offload_or_a_failure_since_our_shelve_can_have_lost_the_disk():
    offload = ServerAction("shelveOffload", Requester.US, 1)
    failed = dataclasses.replace(OURS, failed=True)
    histories = [OURS], [OURS, offload, failed], [offload, OURS], [failed]
    assert list(map(snapshots.may_have_lost_disk, histories)) == [
        False,
        False,
        True,
        True,
    ]
