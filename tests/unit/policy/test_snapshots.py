import dataclasses

import pytest

from nova_uniserver.policy import snapshots
from nova_uniserver.policy.aftercare import Action, By
from nova_uniserver.policy.snapshots import Case, Reason

OURS = Action("shelve", By.US, 0)
BACK = Case("active", None, True, [OURS], unshelved=False, complete=True)


def after(name, by=By.SOMEONE):
    return {"actions": [Action(name, by, 1), OURS]}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, Reason.SHELVE_FAILED),
        (after("resetState", By.US), Reason.ONLY_DISK),
        ({"state": "error", "complete": False}, Reason.SHELVE_FAILED),
        ({"state": "deleted"}, Reason.SERVER_DELETED),
        ({"records_resets": False}, Reason.ONLY_DISK),
        ({"state": None}, Reason.SERVER_UNKNOWN),
        ({**after("delete"), "state": None}, Reason.SERVER_UNKNOWN),
        ({**after("delete"), "state": "error"}, Reason.ONLY_DISK),
        ({"state": "shelved_offloaded", "unshelved": True}, Reason.SERVER_UNSHELVED),
        ({"state": None, "actions": []}, Reason.SERVER_UNKNOWN),
        ({"actions": [Action("shelve", By.SOMEONE, 0)]}, Reason.SERVER_UNKNOWN),
        ({"task": "shelving", "complete": False}, Reason.SERVER_BUSY),
        ({"state": "shelved"}, Reason.ONLY_DISK),
        ({"state": "shelved_offloaded", "complete": False}, Reason.ONLY_DISK),
        ({"state": "soft-delete"}, Reason.ONLY_DISK),
        ({"state": "error"}, Reason.ONLY_DISK),
        ({"on_a_host": False}, Reason.ONLY_DISK),
        (after("unshelve", By.US), Reason.ONLY_DISK),
        (after("shelveOffload", By.US), Reason.ONLY_DISK),
        (after("resetState"), Reason.ONLY_DISK),
        (after("rebuild"), Reason.ONLY_DISK),
    ],
)
def test_a_snapshot_goes_only_on_evidence(changes, reason):
    found = snapshots.judge(dataclasses.replace(BACK, **changes))
    assert found is reason
    kept = (Reason.ONLY_DISK, Reason.SERVER_BUSY, Reason.SERVER_UNKNOWN)
    assert found.deletes is (reason not in kept)
