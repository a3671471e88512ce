"""Installs an earlier release of the product from git history, beside the checkout."""

import subprocess
import sys

from tools.labcloud.control import RECOVERY
from tools.labcloud.host import SERVICE
from tools.labcloud.node import Node
from tools.labcloud.plan import CONTROL, RELEASE, RELEASE_SOURCE, ROOT, LabError, Plan

#: The services on the control node that load the product.
CONTROL_SERVICES = ("nova-api", *RECOVERY, "scheduler")


def install_everywhere(plan: Plan) -> None:
    _build(plan.release)
    for service in CONTROL_SERVICES:
        Node(CONTROL).install(service, RELEASE)
    for host in plan.hosts:
        Node(host).install(SERVICE, RELEASE)


def _build(commit: str) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise LabError(f"git history lacks {commit}; run: git fetch --unshallow")
    RELEASE_SOURCE.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=RELEASE_SOURCE, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    where = ["--no-build-isolation", f"--target={RELEASE}", str(RELEASE_SOURCE)]
    subprocess.run([*pip, *where], check=True)
