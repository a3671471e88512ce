import pytest

from nova_uniserver.policy.repair import leftovers
from nova_uniserver.policy.repair.leftovers import LastMove, VolumeAttachment


def attachment(name, host=None, kind="iscsi", since="5"):
    return VolumeAttachment(name, "volume", "attached", kind, host, since)


@pytest.mark.parametrize(
    ("kept", "other", "guest_host", "goes"),
    [
        ("a", attachment("other", "b"), "a", True),
        ("a", attachment("other", kind=None), "a", True),
        # It shares the export of the guest's host, unless there is no export.
        ("a", attachment("other", "a"), "a", False),
        ("a", attachment("other", "a", "rbd"), "a", True),
        # Cinder does not show its host.
        ("a", attachment("other", since="6"), "a", True),
        ("a", attachment("other", since="5"), "a", False),
        ("a", attachment("other", since="4"), "a", False),
        # The mapping names the wrong host's, or one whose host is not shown.
        ("b", attachment("other", "a", "rbd"), "a", False),
        (None, attachment("other", "b"), "a", False),
        ("b", attachment("other", "a"), None, True),
    ],
)
def test_which_attachment_may_go(kept, other, guest_host, goes):
    found = leftovers.removable([attachment("kept", kept), other], "kept", guest_host)
    assert found == ([other] if goes else [])


def test_nothing_goes_if_the_named_attachment_is_missing():
    assert leftovers.removable([attachment("other", kind=None)], "gone", None) == []


@pytest.mark.parametrize(
    ("state", "task", "host", "move", "idle"),
    [
        ("active", None, "a", None, True),
        ("active", None, "a", LastMove("error", "b"), True),
        ("active", "migrating", "a", LastMove("error", "b"), False),
        ("active", None, "a", LastMove("running", "b"), False),
        ("active", None, "b", LastMove("running", "b"), True),
        ("error", None, None, LastMove("accepted", None), False),
        ("resized", None, "b", LastMove("finished", "b"), False),
        ("shelved_offloaded", None, None, LastMove("running", "b"), True),
    ],
)
def test_whether_a_server_is_idle(state, task, host, move, idle):
    assert leftovers.is_idle(state, task, host, move) is idle


@pytest.mark.parametrize(
    ("state", "host", "codes"),
    [
        (
            "active",
            "a",
            {"far": "attachment_left_behind", "twin": "attachment_in_doubt"},
        ),
        ("error", "a", {"far": "attachment_left_behind"}),
        ("error", None, {}),
        (
            "shelved_offloaded",
            None,
            dict.fromkeys(["far", "twin"], "attachment_left_behind"),
        ),
    ],
)
def test_an_attachment_that_must_stay_is_reported(state, host, codes):
    found = [attachment("kept", "a"), attachment("far", "b"), attachment("twin", "a")]
    steps = leftovers.plan(found, "kept", state, host)
    assert {each.id: why.code for each, why in steps} == codes
