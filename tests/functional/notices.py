"""A tenant whose servers get notices."""

from nova.compute import api

from nova_uniserver.demo.client import Client
from nova_uniserver.demo.waiting import wait_until

KEY, OPT_IN = "uniserver:notice", {"uniserver:notices": "true"}
#: A promise that no test waits out.
LONG = 300


class Owner(Client):
    """A user who is no admin."""

    def __init__(self, site):
        super().__init__("owner")
        self.site = site

    def boot(self, priority, vcpus=1, seconds=None, **more):
        specs = {"uniserver:notice_seconds": str(seconds)} if seconds else {}
        flavor = self.site.admin.flavor(priority, vcpus, extra_specs=specs)
        server = self.request("mine", flavor, **more)
        self.site.await_server(server, "ACTIVE")
        return server

    def notice(self, server):
        return self.server(server)["metadata"].get(KEY)

    def await_notice(self, server, what):
        """Return the fields of its notice, once that is of this kind."""

        def found():
            text = self.notice(server) or ""
            return text.startswith(f"what={what} ") and text

        text = wait_until(found, f"a notice of {what}")
        fields = dict(each.split("=") for each in text.split())
        assert list(fields) == ["what", "why", "not_before", "id"]
        return fields

    def await_no_notice(self, server):
        wait_until(lambda: not self.notice(server), "its notice to be removed")

    def write(self, server, text):
        self.call("POST", f"/servers/{server}/metadata", {"metadata": {KEY: text}})

    def erase(self, server):
        self.call("DELETE", f"/servers/{server}/metadata/{KEY}")

    def acknowledge(self, server, notice):
        self.write(server, f"ack-{notice['id']}")


def fail_writes(monkeypatch, fails):
    """Make Nova answer a write of metadata with HTTP 500 while fails(server)."""
    write = api.API.update_instance_metadata

    def write_or_fail(self, context, instance, *args, **more):
        if fails(instance.uuid):
            raise RuntimeError("the database has gone away")
        return write(self, context, instance, *args, **more)

    monkeypatch.setattr(api.API, "update_instance_metadata", write_or_fail)


def forged(notice):
    return " ".join(
        f"{name}={value}"
        for name, value in (notice | {"not_before": "2999-01-01T00:00:00Z"}).items()
    )
