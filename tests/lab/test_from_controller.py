"""Commands for a named host, and readers, on the real Keystone, APIs and queue."""

import json
import os
import subprocess

import pytest

from tools.labcloud import configs
from tools.labcloud.plan import BIN, ROOT


def run(site, words, program=("nova-uniserver",), **login):
    """Return a command's exit status, and its result or its message."""
    done = subprocess.run(
        [BIN / program[0], *program[1:], *words.split(), "-f", "json"],
        env={"PATH": os.defpath, **site.plan.environment(), **login},
        capture_output=True,
        text=True,
        check=False,
    )
    return done.returncode, done.stderr if done.returncode else json.loads(done.stdout)


@pytest.fixture
def reader(site):
    """Set a reader up as the manual says, and yield its variables."""
    admin, folder = site.admin, configs.POLICIES
    project = admin.create("identity", "/projects", "project", name="operators")["id"]
    fields = {"name": "watcher", "password": site.plan.password}
    user = admin.create("identity", "/users", "user", **fields)["id"]
    (role,) = admin.call("identity", "GET", "/roles?name=reader")["roles"]
    admin.call(
        "identity", "PUT", f"/projects/{project}/users/{user}/roles/{role['id']}"
    )
    folder.mkdir(exist_ok=True)
    for file in (ROOT / "etc/nova").glob("nova-uniserver-reader-*.yaml"):
        (folder / file.name).write_text(file.read_text().replace("PROJECT_ID", project))
    yield {"OS_USERNAME": "watcher", "OS_PROJECT_NAME": "operators"}
    for file in list(folder.iterdir()):
        file.unlink()
    admin.call("identity", "DELETE", f"/users/{user}")
    admin.call("identity", "DELETE", f"/projects/{project}")


def test_an_admin_orders_from_a_controller_and_a_reader_only_reads(site, reader):
    (server,) = site.boot(0, host="host1")
    assert run(site, f"server set {server} --priority 3")[1]["priority"] == 3

    site.use("host2").inject()
    site.await_state("host2", "Unreliable")
    assert run(site, "explain host2", **reader)[1]["state"] == "unreliable"
    assert run(site, "host show host1", **reader)[1]["servers"] == {"priority 3": 1}
    for words in (f"server history {server}", "host plan host1"):
        assert run(site, words, **reader) == (0, run(site, words)[1])
    for words in ("reset host2", "pause", f"server unset {server}"):
        assert run(site, words, **reader)[0] == 1
    assert site.state("host2") == "Unreliable"
    shown = run(site, "reset host2", program=("openstack", "uniserver"))[1]
    assert shown["state"] == "reliable"
    site.await_state("host2", "Reliable")

    before = site.console(server)[-1]
    site.use("host1")
    assert run(site, "drill host1 unreliable")[1]["drill_ends"]
    site.await_rescue(server, "host1", before)
    assert run(site, "drill host1 end")[1]["state"] == "reliable"
    shown = run(site, f"server set {server} --exempt")[1]
    assert (shown["priority"], shown["exempt"]) == (3, True)
    assert run(site, f"server unset {server}")[1]["priority"] == 0
