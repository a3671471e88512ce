"""Holds back one message, as a queue does in an outage."""

import functools

from nova_uniserver.demo.waiting import wait_until


def hold_once(monkeypatch, owner, name):
    """Hold the next cast. Return a function that awaits it and gives its delivery."""
    send, held = getattr(owner, name), []

    def hold(*args, **more):
        if held:
            return send(*args, **more)
        return held.append(functools.partial(send, *args, **more))

    monkeypatch.setattr(owner, name, hold)
    return lambda: wait_until(lambda: held, f"the message {name}")[0]
