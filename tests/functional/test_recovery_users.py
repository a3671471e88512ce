"""A host knows the recovery service's user from placement, and needs no login."""

import threading

import pytest

from nova_uniserver.cloud import marks
from nova_uniserver.compute.migration.users import RecoveryUsers
from nova_uniserver.exception import Unreachable
from tests.functional.faults import fail_while


def test_a_user_that_was_read_in_advance_stays_ours_through_an_outage(
    open_site, monkeypatch
):
    site, outage = open_site(1), threading.Event()
    placement = site.machines["a"].manager.placement_reader
    asked, warned = RecoveryUsers(placement), RecoveryUsers(placement)
    assert "ours" not in asked
    name = {"name": marks.user_class("ours")}
    site.admin.placement.call("POST", "/resource_classes", name)
    assert "ours" in asked
    warned.refresh()

    fail_while(monkeypatch, outage, placement, "get")
    outage.set()
    with pytest.raises(Unreachable):
        warned.refresh()
    for users in (asked, warned):
        assert "ours" in users
        assert "other" not in users
        assert None not in users
