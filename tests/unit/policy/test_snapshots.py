import dataclasses

import pytest

from nova_uniserver.policy.recovery.restore import Requester, ServerAction
from nova_uniserver.policy.repair import snapshots
from nova_uniserver.policy.repair.snapshots import SnapshotCase, SnapshotUse

OURS = ServerAction("shelve", Requester.US, 0)
BACK = SnapshotCase("active", None, True, [OURS], unshelved=False, complete=True)


def after(name, by=Requester.SOMEONE):
    return {"actions": [ServerAction(name, by, 1), OURS]}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, SnapshotUse.SHELVE_FAILED),
        (after("resetState", Requester.US), SnapshotUse.ONLY_DISK),
        ({"state": "error", "complete": False}, SnapshotUse.SHELVE_FAILED),
        ({"state": "deleted"}, SnapshotUse.SERVER_DELETED),
        ({"records_resets": False}, SnapshotUse.ONLY_DISK),
        ({"state": None}, SnapshotUse.SERVER_UNKNOWN),
        ({**after("delete"), "state": None}, SnapshotUse.SERVER_UNKNOWN),
        ({**after("delete"), "state": "error"}, SnapshotUse.ONLY_DISK),
        (
            {"state": "shelved_offloaded", "unshelved": True},
            SnapshotUse.SERVER_UNSHELVED,
        ),
        ({"state": None, "actions": []}, SnapshotUse.SERVER_UNKNOWN),
        (
            {"actions": [ServerAction("shelve", Requester.SOMEONE, 0)]},
            SnapshotUse.SERVER_UNKNOWN,
        ),
        ({"task": "shelving", "complete": False}, SnapshotUse.SERVER_BUSY),
        ({"state": "shelved"}, SnapshotUse.ONLY_DISK),
        ({"state": "shelved_offloaded", "complete": False}, SnapshotUse.ONLY_DISK),
        ({"state": "soft-delete"}, SnapshotUse.ONLY_DISK),
        ({"state": "error"}, SnapshotUse.ONLY_DISK),
        ({"on_a_host": False}, SnapshotUse.ONLY_DISK),
        (after("unshelve", Requester.US), SnapshotUse.ONLY_DISK),
        (after("shelveOffload", Requester.US), SnapshotUse.ONLY_DISK),
        (after("resetState"), SnapshotUse.ONLY_DISK),
        (after("rebuild"), SnapshotUse.ONLY_DISK),
    ],
)
def test_a_snapshot_goes_only_on_evidence(changes, reason):
    found = snapshots.judge(dataclasses.replace(BACK, **changes))
    assert found is reason
    kept = (SnapshotUse.ONLY_DISK, SnapshotUse.SERVER_BUSY, SnapshotUse.SERVER_UNKNOWN)
    assert found.deletes is (reason not in kept)
