"""The shim on Nova's libvirt driver, connected to libvirt's own test hypervisor."""

import json
import subprocess
import sys

import pytest

# A process of its own, because Nova's fixtures forbid the import of libvirt.
PROGRAM = """
import json, sys
from nova.cmd import compute
import libvirt
from nova import config, objects
from nova.virt import driver as nova_driver
from nova_uniserver.compute import driver

objects.register_all()
config.parse_args(["test"], default_config_files=[], configure_db=False, init_rpc=False)
config.CONF.set_override("connection_uri", "test:///default", "libvirt")
if sys.argv[1] == "patched":
    libvirt.virConnect.getErrorsUniserver = lambda self: [self.getType()]
if sys.argv[1] == "unsupported":
    libvirt.virConnect.getErrorsUniserver = lambda self: self.getSEVInfo()
shim = driver.extend(nova_driver.load_compute_driver(None, "libvirt.LibvirtDriver"))
call = shim.uniserver_hypervisor_call()
print(json.dumps([type(shim).__name__, shim.list_instances(), call and call()]))
"""


@pytest.mark.parametrize(
    ("hypervisor", "answer"),
    [("stock", None), ("patched", ["TEST"]), ("unsupported", None)],
)
def test_the_connections_own_call_is_used_where_it_works(hypervisor, answer):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, hypervisor], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [
        "LibvirtDriver",
        ["test"],
        answer,
    ]
