import itertools

import pytest

from nova_uniserver import clock
from nova_uniserver.cloud.marks.host_summary import LISTS_TO_AWAIT
from nova_uniserver.compute.guests.listing import GuestLister


@pytest.fixture(autouse=True)
def ticking(monkeypatch):
    monkeypatch.setattr(clock, "now", itertools.count(1).__next__)


def dates(lister, *lists):
    return len({lister.dated(each).listed for each in lists})


def test_only_a_change_renews_the_date():
    assert dates(GuestLister(can_be_asked=True), "ab", "ba", "a", "a", "ab") == 3


def test_a_request_brings_as_many_new_dates_as_prove_a_list_current():
    lister = GuestLister(can_be_asked=True)
    old = lister.dated("a")
    lister.request()
    new = {lister.dated("a") for _ in range(10)}
    assert len(new - {old}) == LISTS_TO_AWAIT


def test_a_host_that_cannot_be_asked_dates_every_list():
    assert dates(GuestLister(can_be_asked=False), "a", "a", "a") == 3
