"""Runs tempest against the lab."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence

from tools.labcloud import population
from tools.labcloud.client import Client
from tools.labcloud.plan import BIN, HOME, ROOT, Options, Plan, write_ini

WORKSPACE = HOME / "tempest"
_OFF = (
    "console_output",
    "snapshot",
    "shelve",
    "interface_attach",
    "config_drive",
    "metadata_service",
)
_CEPH: Options = {
    "compute": {"fixed_network_name": population.NETWORK},
    "compute-feature-enabled": {
        **dict.fromkeys(("console_output", "snapshot", "shelve"), True),
        "block_migration_for_live_migration": False,
        "volume_backed_live_migration": True,
        "volume_multiattach": True,
    },
    "volume": {
        "catalog_type": "volumev3",
        "max_microversion": "latest",
        "volume_type_multiattach": population.MULTIATTACH,
    },
    "service_available": {"cinder": True},
}


def run(plan: Plan, arguments: Sequence[str]) -> int:
    image, other_image = population.image_ids(Client(plan))
    lab = shlex.join([sys.executable, "-m", "tools.labcloud"])
    config = write_ini(
        WORKSPACE / "tempest.conf",
        {
            "DEFAULT": {"log_file": WORKSPACE / "tempest.log"},
            "oslo_concurrency": {"lock_path": WORKSPACE / "locks"},
            "auth": {
                "admin_username": "admin",
                "admin_password": plan.password,
                "admin_project_name": "admin",
                "admin_domain_name": "Default",
                "create_isolated_networks": False,
            },
            "identity": {
                "uri_v3": plan.url("keystone", inside=False),
                "v3_endpoint_type": "public",
            },
            "compute": {
                "image_ref": image,
                "image_ref_alt": other_image,
                "flavor_ref": "small",
                "flavor_ref_alt": "medium",
                "max_microversion": "latest",
                "min_compute_nodes": len(plan.hosts),
            },
            "compute-feature-enabled": {
                "resize": True,
                "live_migration": True,
                "cold_migration": True,
                "block_migration_for_live_migration": True,
                **dict.fromkeys(_OFF, False),
            },
            "placement": {"max_microversion": "latest"},
            "validation": {"run_validation": False},
            "service_available": {
                "cinder": False,
                "swift": False,
                "neutron": True,
                "uniserver": True,
            },
            "uniserver": {
                "inject_command": f"{lab} inject {{host}}",
                "repair_command": f"{lab} repair {{host}}",
                "kill_command": f"{lab} kill {{host}}",
                "boot_command": f"{lab} start {{host}}",
                "image_counts": not plan.ceph,
            },
        },
        _CEPH if plan.ceph else {},
    )
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"PYTHONPATH": str(ROOT), "HOME": str(WORKSPACE)}
    command = [str(BIN / "tempest"), "run", f"--config-file={config}", *arguments]
    return subprocess.call(command, cwd=WORKSPACE, env=env)
