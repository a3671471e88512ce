import threading

import pytest

from nova_uniserver.compat.turns import Turns


def test_a_turn_is_refused_while_its_holder_hangs_and_other_subjects_go_on():
    turns = Turns(0.01)
    with turns.take("a") as first:
        for _ in range(2):
            with turns.take("a") as second, turns.take("b") as other:
                assert (first, second, other) == (True, False, True)
    with turns.take("a") as again:
        assert again


def test_a_waiting_request_gets_the_turn_when_the_holder_fails():
    turns, got = Turns(600), []

    def wait():
        with turns.take() as free:
            got.append(free)

    waiter = threading.Thread(target=wait, daemon=True)

    def fail():
        with turns.take():
            waiter.start()
            waiter.join(0.05)
            raise OSError(len(got))

    with pytest.raises(OSError, match="0"):
        fail()
    waiter.join(60)
    assert got == [True]
