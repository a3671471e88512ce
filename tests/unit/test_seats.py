import threading

from nova_uniserver.policy.scheduling.budget import Account, Budget, EvictionCause
from nova_uniserver.scheduler.preemption import cap

A, B = (Account(EvictionCause.REQUEST, name) for name in "ab")


def test_a_rescue_gets_its_seat_while_a_boot_waits_for_a_cell(monkeypatch):
    seats, got = cap.Seats(Budget(2, 0.5)), []

    def rescue():
        with seats.taken(Account(EvictionCause.EVACUATION)) as seated:
            got.append(seated)

    def slow_cell(project):
        thread = threading.Thread(target=rescue, daemon=True)
        thread.start()
        thread.join(10)
        got.append("answered")
        return False

    monkeypatch.setattr(cap.history, "only_project", slow_cell)
    with seats.taken(A), seats.taken(A) as second:
        assert (got, second) == ([True, "answered"], False)


def test_another_projects_seats_leave_fewer_places():
    seats = cap.Seats(Budget(3, 0.5))
    with seats.taken(B):
        assert seats.places(A) == 1
    with seats.taken(A):
        assert seats.places(A) == 2
