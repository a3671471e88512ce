"""Threads that count the fleet while placement is slow."""

import threading
from concurrent import futures
from unittest import mock

from nova_uniserver import conf
from nova_uniserver.cloud.fleet import Fleet
from nova_uniserver.policy.scheduling.placement import Census


def test_a_slow_fresh_count_does_not_hold_up_a_reader_of_the_cache():
    placement, entered, answer = mock.Mock(), threading.Event(), threading.Event()
    placement.traits.return_value, placement.providers.return_value = set(), {"a": "a"}
    fleet = Fleet(placement, conf.placement.settings(conf.load([])), 600, mock.Mock())
    assert fleet.census() == Census(0, 1)

    def slowly(*_):
        entered.set()
        answer.wait(30)
        return {"a": "a", "b": "b"}

    placement.providers.side_effect = slowly
    with futures.ThreadPoolExecutor() as pool:
        fresh = pool.submit(fleet.census, fresh=True)
        assert entered.wait(30)
        cached = fleet.census()
        answer.set()
    assert (cached, fresh.result()) == (Census(0, 1), Census(0, 2))
