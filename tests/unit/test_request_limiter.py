import threading

from nova_uniserver.policy.scheduling.budget import Account, Budget, EvictionCause
from nova_uniserver.scheduler.preemption import limits

A, B = (Account(EvictionCause.REQUEST, name) for name in "ab")


def test_a_rescue_is_admitted_while_a_boot_waits_for_a_cell(monkeypatch):
    limiter, got = limits.RequestLimiter(Budget(2, 0.5)), []

    def rescue():
        with limiter.admit(Account(EvictionCause.EVACUATION)) as admitted:
            got.append(admitted)

    def slow_cell(project):
        thread = threading.Thread(target=rescue, daemon=True)
        thread.start()
        thread.join(10)
        got.append("answered")
        return False

    monkeypatch.setattr(limits.history, "only_project", slow_cell)
    with limiter.admit(A), limiter.admit(A) as second:
        assert (got, second) == ([True, "answered"], False)


def test_another_projects_requests_leave_fewer_places():
    limiter = limits.RequestLimiter(Budget(3, 0.5))
    with limiter.admit(B):
        assert limiter.places(A) == 1
    with limiter.admit(A):
        assert limiter.places(A) == 2
