"""Keystone is a stand-in here, behind keystoneauth's own session and discovery."""

import types

import pytest
import webob
import webob.dec
from keystoneauth1 import session
from keystoneauth1.identity import v3
from wsgi_intercept import interceptor

from nova_uniserver.cloud import projects
from nova_uniserver.conf.auth import Access
from nova_uniserver.exception import Unreachable

URL = "http://keystone.invalid:80"
PROJECT = {"id": "0f3c9a1e77b24c0d9e5a1b2c3d4e5f60", "name": "octavia"}


@pytest.fixture
def cloud():
    """A cloud with one project and no server. The catalog has no version in its URL."""
    cloud = types.SimpleNamespace(call=lambda *_: {"servers": []}, status=200)
    links = [{"rel": "self", "href": f"{URL}/v3"}]
    catalog = [{"type": "identity", "endpoints": [{"interface": "public", "url": URL}]}]
    token = {"expires_at": "9999-01-01T00:00:00Z", "methods": [], "catalog": catalog}
    answers = {
        "/": {
            "versions": {
                "values": [{"id": "v3.14", "status": "stable", "links": links}]
            }
        },
        "/v3/auth/tokens": {"token": token},
        f"/v3/projects/{PROJECT['id']}": {"project": PROJECT},
        "/v3/projects?name=octavia": {"projects": [PROJECT]},
    }

    @webob.dec.wsgify
    def keystone(request):
        body = answers.get(request.path_qs or "/")
        status = cloud.status if "projects" in request.path else 200
        response = webob.Response(status=status if body else 404, json=body or {})
        response.headers["X-Subject-Token"] = "token"
        return response

    login = v3.Password(f"{URL}/v3", user_id="u", password="p", project_id="p")
    cloud.access = Access(session.Session(login), interface="internal")
    with interceptor.RequestsInterceptor(lambda: keystone, url=URL):
        yield cloud


def test_a_project_without_servers_is_found_by_its_id_alone(cloud):
    assert projects.exists(cloud, PROJECT["id"])
    assert not projects.exists(cloud, "octavia")
    assert projects.named(cloud.access, "octavia") == [PROJECT["id"]]


def test_an_outage_of_keystone_is_not_taken_for_a_missing_project(cloud):
    cloud.status = 503
    with pytest.raises(Unreachable):
        projects.exists(cloud, PROJECT["id"])
