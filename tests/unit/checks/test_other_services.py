"""The checks of Masakari and of the service token, against a small HTTP server."""

import contextlib
import http.server
import json
import threading
from urllib import parse

import pytest

from nova_uniserver import conf
from nova_uniserver.checks import credentials, masakari
from nova_uniserver.checks.node import Node, verdict
from nova_uniserver.conf import nova
from tools.labcloud.plan import write_ini

ROLES = {"nova": ["admin", "service"], "uniserver": ["admin"]}


class Handler(http.server.BaseHTTPRequestHandler):
    """Keystone's tokens, and Masakari's lists with one row on each page."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        user = body["auth"]["identity"]["password"]["user"]["id"]
        if user not in ROLES:
            return self.answer(401, {})
        endpoints = [{"interface": "public", "url": self.server.endpoint}]
        catalog = [{"type": "instance-ha", "endpoints": endpoints}]
        token = {
            "methods": ["password"],
            "expires_at": "9999-01-01T00:00:00Z",
            "roles": [{"id": name, "name": name} for name in ROLES[user]],
            "catalog": catalog if self.server.endpoint else [],
        }
        return self.answer(201, {"token": token})

    def do_GET(self):
        url = parse.urlsplit(self.path)
        path = url.path.removeprefix(self.server.root)
        if path not in self.server.lists:
            return self.answer(404, {})
        after = int(dict(parse.parse_qsl(url.query)).get("marker", 0))
        rows = [{"id": n, **row} for n, row in enumerate(self.server.lists[path], 1)]
        return self.answer(200, {path.rpartition("/")[2]: rows[after : after + 1]})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("X-Subject-Token", "token")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def cloud():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = server.endpoint = f"http://127.0.0.1:{server.server_port}"
        server.root, server.lists = "/v1", {"/segments": []}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        with contextlib.ExitStack() as stack:
            stack.callback(server.shutdown)
            yield server


def login(cloud, user):
    return {
        "auth_type": "v3password",
        "auth_url": f"{cloud.url}/v3",
        "user_id": user,
        "password": "hunter2",
    }


@pytest.fixture
def run(cloud, tmp_path):
    def run_check(check, role="recovery", **groups):
        groups["uniserver_auth"] = login(cloud, "uniserver")
        path = write_ini(tmp_path / "nova.conf", groups)
        node = Node(nova.register(conf.load([str(path)])), [role])
        node.hosts = dict.fromkeys(["node1", "node2"])
        result = verdict(check(node))
        return result and (result.code.name, result.details)

    return run_check


def add_segment(cloud, name, *hosts, on_maintenance=False, **fields):
    cloud.lists["/segments"].append({"name": name, "uuid": f"id-{name}", **fields})
    cloud.lists[f"/segments/id-{name}/hosts"] = [
        {"name": each, "on_maintenance": on_maintenance} for each in hosts
    ]


@pytest.mark.parametrize(
    ("endpoint", "root"),
    [("", "/v1"), ("/ha/", "/ha/v1"), ("/v1", "/v1"), ("/v1/abc", "/v1/abc")],
)
def test_a_shared_host_on_a_later_page_is_a_failure(cloud, run, endpoint, root):
    cloud.endpoint, cloud.root = cloud.url + endpoint, root
    add_segment(cloud, "off", "node1", enabled=False)
    add_segment(cloud, "foreign", "other1", enabled=True)
    assert run(masakari.check)[0] == "SUCCESS"

    add_segment(cloud, "rack7", "other2", "node2")
    code, details = run(masakari.check)
    assert code == "FAILURE"
    named = {each for each in ("node1", "node2", "other", "rack7") if each in details}
    assert named == {"node2", "rack7"}


def test_a_shared_host_is_a_warning_in_a_dry_run(cloud, run):
    add_segment(cloud, "rack7", "node1", enabled=True)
    assert run(masakari.check, uniserver={"dry_run": True})[0] == "WARNING"


def test_a_shared_host_on_maintenance_is_a_warning(cloud, run):
    add_segment(cloud, "rack7", "node1", on_maintenance=True)
    assert run(masakari.check)[0] == "WARNING"


def test_a_masakari_that_cannot_be_read_is_a_warning_until_it_is_deleted(cloud, run):
    cloud.lists.clear()
    assert run(masakari.check)[0] == "WARNING"
    cloud.endpoint = None
    assert run(masakari.check)[0] == "SUCCESS"


def test_a_compute_host_does_not_ask_masakari(run):
    assert run(masakari.check, "compute") is None


@pytest.mark.parametrize(
    ("send", "user", "on_a_host", "on_a_controller"),
    [
        (True, "nova", "SUCCESS", "SUCCESS"),
        (False, "nova", "FAILURE", "WARNING"),
        (True, None, "FAILURE", "WARNING"),
        (True, "unknown", "FAILURE", "WARNING"),
        (True, "uniserver", "WARNING", "WARNING"),
    ],
    ids=["sound", "not sent", "no login", "login refused", "no service role"],
)
def test_the_service_token(cloud, run, send, user, on_a_host, on_a_controller):
    group = {"send_service_user_token": send, **(login(cloud, user) if user else {})}
    code, details = run(credentials.check_service_token, "compute", service_user=group)
    assert code == on_a_host
    assert "hunter2" not in details
    assert (
        run(credentials.check_service_token, "scheduler", service_user=group)[0]
        == on_a_controller
    )
    assert run(credentials.check_service_token, "recovery", service_user=group) is None
