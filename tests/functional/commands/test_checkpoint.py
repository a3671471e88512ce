"""`checkpoint advise --flavor` counts what Nova has recorded, for whoever asks."""

import time

import pytest

from nova_uniserver.demo.client import Client
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.policy.checkpoints import interrupts
from nova_uniserver.reporting.events import Kind
from nova_uniserver.status import interrupts as reader
from tests.functional import releases
from tests.functional.commands import logins

pytestmark = releases.CLAIMS


def advise(user, flavor="batch"):
    words = ("checkpoint", "advise", "--cost", "0.01s", "--flavor", flavor)
    return logins.run(logins.api(user), *words)


def test_a_tenant_and_an_admin_count_real_interrupts(open_cluster, monkeypatch):
    cluster, owner = open_cluster(2, vcpus=2), Client("tenant")
    flavor, began = cluster.admin.flavor(0, 2, "batch"), time.time()
    assert "found 0" in advise("tenant")[1]
    assert "did you mean 'batch'" in advise("tenant", "bach")[1]

    server = owner.request("job", flavor)
    cluster.await_server(server, "ACTIVE")
    owner.act(server, "reboot", {"type": "HARD"})
    cluster.admin.await_idle(server)
    cluster.admin.act(server, "migrate")
    cluster.await_server(server, "VERIFY_RESIZE")
    cluster.admin.act(server, "confirmResize")
    cluster.await_server(server, "ACTIVE")
    cluster.watch()
    cluster.die(cluster.host(server))
    cluster.await_event(Kind.EVACUATED, server=server)
    newcomer = cluster.boot(3, 2)
    cluster.await_server(server, "SHELVED_OFFLOADED")
    evicted = time.time()
    cluster.recovery.stop()
    # It finds no room.
    owner.act(server, "unshelve")
    cluster.admin.await_idle(server)
    owner.call("DELETE", f"/servers/{server}")
    wait_until(lambda: not owner.call("GET", "/servers")["servers"], "the deletion")

    status, message = advise("tenant")
    assert status == 1
    assert "too few interrupts: found 3" in message
    monkeypatch.setattr(interrupts, "FEWEST", 3)
    status, own = advise("tenant", flavor)
    assert status == 0, own
    assert own["causes"] == {"cold_migration": 1, "evacuation": 1, "eviction": 1}
    assert 0 < own["running_s"] < evicted - began
    assert own["mtbf_s"] == pytest.approx(own["running_s"] / 3, rel=0.01)
    assert own["scope"] == "your project"
    assert advise("admin") == (0, own | {"scope": "all projects"})
    assert "found 0" in advise("stranger")[1]

    cluster.delete(newcomer)
    cluster.await_server(cluster.admin.request("other", flavor), "ACTIVE")
    assert advise("admin")[1]["running_s"] > own["running_s"]
    monkeypatch.setattr(reader, "MOST_SERVERS", 1)
    found = reader.read(logins.api("admin"), flavor, time.time())
    assert (found.servers_read, found.servers_found) == (1, 2)
