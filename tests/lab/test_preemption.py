"""A full cloud rescues a guest, and loses nothing of the one that makes way."""

import uuid

import pytest
from keystoneauth1.exceptions import NotFound
from keystoneauth1.identity import v3

from tools.labcloud.client import HOST, Client
from tools.labcloud.waiting import until


def tenant(site):
    """A plain member of a new project."""
    admin, name = site.admin, uuid.uuid4().hex
    project = admin.create("identity", "/projects", "project", name=name)["id"]
    user = admin.create("identity", "/users", "user", name=name, password=name)["id"]
    (role,) = admin.call("identity", "GET", "/roles?name=member")["roles"]
    admin.call(
        "identity", "PUT", f"/projects/{project}/users/{user}/roles/{role['id']}"
    )
    url = site.plan.url("keystone", inside=False)
    auth = v3.Password(url, user_id=user, password=name, project_id=project)
    return Client(site.plan, auth)


def test_a_drain_evicts_and_the_victim_returns_with_its_disk(site):
    owner, preemptor = tenant(site), tenant(site)
    site.fill("host2")
    site.fill("host3")
    (high,) = site.boot(3, client=preemptor)
    site.fill("host1")
    site.free("host2")
    (victim,) = site.boot(0, client=owner)
    site.fill("host2")
    before, written = site.console(high)[-1], site.console(victim)[-1].boots

    site.use("host1").inject()

    assert site.await_rescue(high, "host1", before) == "host2"
    # The room that it has left takes the victim, whom an Unreliable host will do for.
    until(lambda: site.server(victim)[HOST] == "host1", "the victim to return")
    assert site.await_idle(victim)["status"] == "ACTIVE"
    assert until(lambda: site.console(victim), "a count")[-1].boots == written + 1
    assert site.running_on(victim) == ["host1"]
    assert owner.actions(victim) == ["create", "uniserver_evict", "shelve", "unshelve"]
    for name in site.hosts:
        site.free(name)
    assert [site.consumers(name) for name in site.hosts] == [{victim}, {high}, set()]


def test_only_its_owner_sees_a_victims_snapshot(site):
    owner, preemptor = tenant(site), tenant(site)
    (victim,) = site.boot(0, client=owner)
    for name in site.hosts:
        site.fill(name)

    site.boot(3, client=preemptor)

    def snapshots(client):
        found = client.call("image", "GET", "/v2/images?visibility=all")["images"]
        return [each["id"] for each in found if each.get("instance_uuid") == victim]

    (snapshot,) = snapshots(site.admin)
    assert snapshots(preemptor) == []
    for path in (f"/v2/images/{snapshot}", f"/v2/images/{snapshot}/file"):
        with pytest.raises(NotFound):
            preemptor.call("image", "GET", path)
    # Without it, the owner could not unshelve the server by hand.
    assert owner.call("image", "GET", f"/v2/images/{snapshot}")["status"] == "active"
