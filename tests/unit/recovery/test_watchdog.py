"""Which loops count as hanging, on a clock that the test moves."""

import contextlib
import threading
import types

import pytest

from nova_uniserver.recovery.watchdog import Watchdog


@pytest.fixture
def service():
    """Its one loop is the test's thread. A request runs the function that it gets."""
    loop = types.SimpleNamespace(name=threading.current_thread().name, due=0)
    it = types.SimpleNamespace(now=0, timeout=30)
    it.request = lambda work, **_: work()
    watchdog = Watchdog([loop], 300, lambda: it.now)
    watchdog.follow_requests(it)

    def hangs_at(now):
        it.now = now
        return bool(watchdog.hanging())

    it.hangs_at = hangs_at
    return it


def test_a_round_without_progress_hangs(service):
    assert (service.hangs_at(300), service.hangs_at(301)) == (False, True)


def test_a_long_round_of_requests_that_fail_does_not_hang(service):
    def fail():
        service.now += 5
        raise ConnectionError

    for _ in range(100):
        with contextlib.suppress(ConnectionError):
            service.request(fail)
        assert not service.hangs_at(service.now)
    assert service.hangs_at(service.now + 301)


def test_a_request_hangs_once_it_outlasts_its_own_timeout(service):
    def wait():
        return service.hangs_at(1500), service.hangs_at(1501)

    assert service.request(wait, timeout=600) == (False, True)


@pytest.mark.parametrize(("seconds", "hangs"), [(1, True), (30, False)])
def test_only_a_slow_request_of_another_thread_excuses_a_loop(service, seconds, hangs):
    service.now, meanwhile = 400, []

    def wait():
        meanwhile.append(service.hangs_at(400 + seconds))

    other = threading.Thread(target=service.request, args=[wait])
    other.start()
    other.join()
    assert (*meanwhile, service.hangs_at(500)) == (hangs, hangs)
    assert service.hangs_at(731)
