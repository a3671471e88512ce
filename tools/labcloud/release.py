"""Installs an earlier release of the product from git history, for the upgrade test."""

import json
import subprocess
import sys

from tools.labcloud.client import Client
from tools.labcloud.control import RECOVERY
from tools.labcloud.host import SERVICE
from tools.labcloud.node import Node
from tools.labcloud.plan import (
    CONTROL,
    RELEASE,
    RELEASE_SOURCE,
    ROOT,
    LabError,
    Options,
    Plan,
)

#: The services on the control node that load the product.
CONTROL_SERVICES = ("nova-api", *RECOVERY, "scheduler")
# In the release's source.
_ACCESS_RULES = "etc/nova/nova-uniserver-access-rules.json"


def install_everywhere(plan: Plan) -> None:
    _build(plan.release)
    for service in CONTROL_SERVICES:
        Node(CONTROL).install(service, RELEASE)
    for host in plan.hosts:
        Node(host).install(SERVICE, RELEASE)


def create_host_login(plan: Plan) -> Options:
    """Create the credential with which the release's hosts drain themselves."""
    ours = Client.of(plan, "uniserver")
    made = ours.create(
        "identity",
        _credentials_path(ours),
        "application_credential",
        name="hosts",
        access_rules=json.loads((RELEASE_SOURCE / _ACCESS_RULES).read_text()),
    )
    return {
        "uniserver_auth": {
            "auth_type": "v3applicationcredential",
            "auth_url": plan.url("keystone"),
            "application_credential_id": made["id"],
            "application_credential_secret": made["secret"],
        }
    }


def delete_host_login(plan: Plan) -> None:
    ours = Client.of(plan, "uniserver")
    path = _credentials_path(ours)
    (credential,) = ours.call("identity", "GET", path)["application_credentials"]
    ours.call("identity", "DELETE", f"{path}/{credential['id']}")


def _credentials_path(user: Client) -> str:
    return f"/users/{user.session.get_user_id()}/application_credentials"


def _build(commit: str) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise LabError(f"git history lacks {commit}; run: git fetch --unshallow")
    RELEASE_SOURCE.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=RELEASE_SOURCE, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    where = ["--no-build-isolation", f"--target={RELEASE}", str(RELEASE_SOURCE)]
    subprocess.run([*pip, *where], check=True)
