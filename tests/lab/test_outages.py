"""A drain outlasts the parts of the control plane that it needs."""

import time

from tools.labcloud.host import SERVICE
from tools.labcloud.waiting import until

OUTAGE = 120


def test_a_drain_outlasts_the_queue_then_keystone_then_the_api(site):
    servers = site.boot(*[3] * 7, host="host1")
    before = {server: site.console(server)[-1] for server in servers}
    source = site.use("host1")
    pid = source.service_pid(SERVICE)

    def interrupt(part):
        requests = len(site.recovery_told("migrating"))
        until(lambda: len(site.recovery_told("migrating")) > requests, "a request", 600)
        site.control.stop(part, cleanly=False)
        end = time.monotonic() + OUTAGE
        try:
            until(
                lambda: time.monotonic() > end or source.service_pid(SERVICE) != pid,
                "the outage to be over",
            )
            assert source.service_pid(SERVICE) == pid
            assert source.guests(), f"the drain was over before {part} came back"
        finally:
            site.control.start(part)

    source.inject()
    for part in ("rabbitmq", "keystone", "nova-api"):
        interrupt(part)

    for server in servers:
        site.await_rescue(server, "host1", before[server])
    assert source.service_pid(SERVICE) == pid
    assert site.consumers("host1") == set()
    assert site.consumers("host2") | site.consumers("host3") == set(servers)
