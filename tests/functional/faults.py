"""Makes calls fail for a time."""


def fail_while(monkeypatch, outage, owner, name):
    original = getattr(owner, name)

    def unless_away(*args, **more):
        if outage.is_set():
            raise ConnectionError("a service is away")
        return original(*args, **more)

    monkeypatch.setattr(owner, name, unless_away)
