"""A host's credential allows the calls that a host makes, and nothing else."""

import pytest
from keystoneauth1.exceptions import Forbidden, NotFound, Unauthorized
from keystoneauth1.identity import v3

from tools.labcloud.client import Client
from tools.labcloud.plan import login

NOBODY = "00000000-0000-4000-8000-000000000000"
REFUSED = (Unauthorized, Forbidden)


@pytest.fixture
def thief(site):
    name, secret = site.plan.credential
    auth = v3.ApplicationCredential(
        site.plan.url("keystone", inside=False),
        application_credential_id=name,
        application_credential_secret=secret,
    )
    return Client(site.plan, auth)


def test_the_calls_of_a_drain_get_through(thief):
    assert thief.call("placement", "GET", "/traits?name=startswith:CUSTOM_")["traits"]
    assert thief.call("placement", "GET", "/resource_providers")["resource_providers"]
    assert "aggregates" in thief.call("compute", "GET", "/os-aggregates")
    for method, path, body in (
        ("POST", "action", {"migrate": None}),
        # No host calls this, but the manual warns that rules cannot tell it apart.
        ("POST", "action", {"forceDelete": None}),
        ("DELETE", "migrations/1", None),
        ("POST", "migrations/1/action", {"force_complete": None}),
    ):
        with pytest.raises(NotFound) as answer:
            thief.call("compute", method, f"/servers/{NOBODY}/{path}", body)
        assert f"Instance {NOBODY} could not be found" in answer.value.response.text


@pytest.mark.parametrize("as_service_token_too", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        "compute GET /servers/detail?all_tenants=1",
        f"compute GET /servers/{NOBODY}",
        f"compute DELETE /servers/{NOBODY}",
        f"compute POST /servers/{NOBODY}/remote-consoles",
        "compute POST /servers",
        "compute POST /flavors",
        "compute POST /os-aggregates/1/action",
        f"compute PUT /os-services/{NOBODY}",
        "placement POST /resource_providers",
        "placement POST /allocations",
        f"placement PUT /resource_providers/{NOBODY}/traits",
        "image GET /v2/images",
        "network GET /v2.0/ports",
        "identity GET /users",
        "identity POST /projects",
    ],
)
def test_any_other_call_is_refused(thief, call, as_service_token_too):
    token = thief.session.get_token()
    headers = {"X-Service-Token": token} if as_service_token_too else {}
    with pytest.raises(REFUSED):
        thief.call(*call.split(), {}, headers=headers)


def test_it_cannot_be_traded_for_a_wider_one(site, thief):
    user, project = thief.session.get_user_id(), thief.session.get_project_id()
    with pytest.raises(REFUSED):
        path = f"/users/{user}/application_credentials"
        thief.create("identity", path, "application_credential", name="wider")
    url = site.plan.url("keystone", inside=False)
    traded = v3.Token(url, thief.session.get_token(), project_id=project)
    with pytest.raises(REFUSED):
        Client(site.plan, traded).call("compute", "GET", "/servers")


def test_a_host_is_given_no_password_of_an_admin(site):
    conf = (site.hosts["host1"].home / "nova.conf").read_text()
    assert site.plan.credential[1] in conf
    assert site.plan.environment()["OS_PASSWORD"] not in conf
    for user in ("nova", "uniserver"):
        assert login(site.plan, user)["password"] not in conf
