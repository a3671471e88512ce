"""Threads share the mark store while its aggregate is deleted and written back."""

import copy
import json
from concurrent import futures

import pytest

from nova_uniserver.cloud.marks.aggregate import FLEET, Login, Until
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.recovery.repair.mark_store import RestoringMarkStore
from nova_uniserver.reporting.executor import Executor


class Aggregates:
    """Nova's aggregates. Another thread can work while one request is under way."""

    def __init__(self):
        self.found, self.meanwhile = [], None

    def call(self, method, path, body=None):
        answer = {"aggregates": copy.deepcopy(self.found)}
        job, self.meanwhile = self.meanwhile, None
        if job:
            futures.ThreadPoolExecutor(1).submit(job).result(timeout=10)
        if len(json.dumps(body)) > 112 * 1024:
            raise Refused(413, "request is too large")
        if body and "aggregate" in body:
            self.found.append(
                {"id": 1, "hosts": [], "metadata": {}} | body["aggregate"]
            )
        elif body:
            if not self.found:
                raise Refused(404, "no such aggregate")
            merged = self.found[0]["metadata"] | body["set_metadata"]["metadata"]
            self.found[0]["metadata"] = {k: v for k, v in merged.items() if v}
        return answer


@pytest.fixture
def nova():
    return Aggregates()


@pytest.fixture
def store(nova):
    store = RestoringMarkStore(nova, "rack")
    store.write((Login, FLEET, Login("us")), (Until, "a", Until(1)))
    return store


def restored_pauses(nova, store):
    store.repair(store.read(), Executor("The service", dry_run=False))
    return RestoringMarkStore(nova, "rack").read().pauses


def test_a_slow_read_does_not_make_it_forget_a_newer_write(nova, store):
    nova.meanwhile = lambda: store.write((Until, "a", Until(2)))
    store.read()
    nova.found.clear()
    assert restored_pauses(nova, store) == {"a": Until(2)}


def test_a_write_that_finds_the_aggregate_gone_restores_the_other_marks(nova, store):
    nova.found.clear()
    store.write((Until, "b", Until(2)))
    assert set(RestoringMarkStore(nova, "rack").read().pauses) == {"a", "b"}


def test_a_write_is_refused_while_old_marks_could_overwrite_it(nova, store):
    def write():
        with pytest.raises(Unreachable):
            store.write((Until, "a", Until(2)))

    nova.found.clear()
    marks = store.read()
    nova.meanwhile = write
    store.repair(marks, Executor("The service", dry_run=False))
    store.write((Until, "a", Until(3)))
    assert restored_pauses(nova, store) == {"a": Until(3)}


def test_more_marks_than_fit_into_one_request_are_written_back(nova, store):
    hosts = [f"{number}.{'x' * 100}" for number in range(2000)]
    store.write(*((Until, host, Until(1)) for host in hosts))
    nova.found.clear()
    assert set(restored_pauses(nova, store)) == {"a", *hosts}
