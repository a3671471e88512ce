"""What a host does about a resize on which Nova no longer works."""

import pytest

from nova_uniserver.policy.repair import resizes
from nova_uniserver.policy.repair.resizes import Resize


def resize(status, kept=True, at_source=True, evacuated=True, superseded=False):
    return Resize(status, kept, at_source, evacuated, superseded)


@pytest.mark.parametrize(
    ("each", "broken"),
    [
        (resize("migrating", evacuated=False), True),
        (resize("migrating", superseded=True), False),
        (resize("error"), True),
        (resize("error", evacuated=False), False),
        (resize("reverted"), True),
        (resize("reverted", kept=False), False),
        (resize("confirmed"), False),
    ],
)
def test_only_one_that_has_not_ended_by_itself_is_ended(each, broken):
    assert resizes.broken_off(each) is broken


def test_the_snapshot_of_a_revert_that_has_failed_by_itself_is_kept():
    assert resizes.needs_its_snapshot(resize("error", kept=False))
    assert not resizes.needs_its_snapshot(resize("error", kept=False, at_source=False))


@pytest.mark.parametrize(
    ("each", "since", "rolls_back"),
    [
        (resize("reverted"), ["evacuate", "resetState"], True),
        (resize("reverted"), ["evacuate", "uniserver_override"], True),
        (resize("reverted"), ["evacuate", "reboot", "resetState"], False),
        (resize("reverted", kept=False), ["evacuate"], False),
        (resize("reverted", at_source=False), ["evacuate"], False),
        (resize("reverted", superseded=True), ["evacuate", "evacuate"], False),
        (resize("reverting"), ["evacuate"], False),
    ],
)
def test_no_disk_is_rolled_back_that_a_guest_may_have_written(each, since, rolls_back):
    actions = [*since, "revertResize", "resize", "create"]
    assert resizes.may_be_half_rolled_back(each, actions) is rolls_back
