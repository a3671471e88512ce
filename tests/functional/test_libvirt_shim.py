"""The shim on Nova's libvirt driver, connected to libvirt's own test hypervisor."""

import json
import subprocess
import sys

import pytest

from nova_uniserver.compat import threads

THREADS = pytest.mark.skipif(threads.green(), reason="eventlet queues the events")

# A process of its own, because Nova's fixtures forbid the import of libvirt.
SET_UP = """
import json, os, sys, threading
from nova.cmd import compute
import libvirt
from nova import config, objects
from nova.virt import driver as nova_driver
from nova_uniserver.compute import driver

objects.register_all()
config.parse_args(["test"], default_config_files=[], configure_db=False, init_rpc=False)
config.CONF.set_override("connection_uri", "test:///default", "libvirt")
shim = driver.extend(nova_driver.load_compute_driver(None, "libvirt.LibvirtDriver"))

def finish(result):
    print(json.dumps(result), flush=True)
    os._exit(0)
"""
ERROR_COUNTS = """
if sys.argv[1] == "patched":
    libvirt.virConnect.getErrorsUniserver = lambda self: [self.getType()]
if sys.argv[1] == "unsupported":
    libvirt.virConnect.getErrorsUniserver = lambda self: self.getSEVInfo()
call = shim.uniserver_hypervisor_call()
finish([type(shim).__name__, shim.list_instances(), call and call()])
"""
SLOW_LISTENER = """
heard, timer_fired = threading.Event(), threading.Event()
shim.register_event_listener(lambda event: heard.set() or threading.Event().wait())
shim._host.initialize()
domain = shim._host.get_connection().lookupByName("test")
domain.suspend()
assert heard.wait(30)
libvirt.virEventAddTimeout(10, lambda *_: timer_fired.set(), None)
finish(timer_fired.wait(30))
"""
CLOSED_IN_A_CALL = """
host = shim._host
old = host.get_connection()
host._test_connection = lambda conn: host._close_callback(conn, 0, None)
found = []
caller = threading.Thread(target=lambda: found.append(host.get_connection()))
caller.start()
caller.join(30)
finish([each is not old for each in found])
"""


def run(program, *arguments):
    result = subprocess.run(
        [sys.executable, "-c", SET_UP + program, *arguments],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("hypervisor", "answer"),
    [("stock", None), ("patched", ["TEST"]), ("unsupported", None)],
)
def test_the_connections_own_call_is_used_where_it_works(hypervisor, answer):
    assert run(ERROR_COUNTS, hypervisor) == ["LibvirtDriver", ["test"], answer]


@THREADS
def test_libvirts_event_loop_goes_on_while_an_event_waits_for_the_conductor():
    assert run(SLOW_LISTENER) is True


@THREADS
def test_a_connection_that_closes_while_it_is_tested_is_replaced():
    assert run(CLOSED_IN_A_CALL) == [True]
