"""nova-uniserver-health against real processes of the recovery service."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from nova_uniserver.demo.waiting import wait_until
from tests.functional import releases

ROOT = Path(__file__).parents[3]
# The victims' loop blocks for good, or its thread ends, once the file exists.
BREAK = """
import pathlib, threading
from nova_uniserver.recovery.repair.victims import Victims
def run(self):
    if pathlib.Path({path!r}).exists():
        {fault}
    return 0.05
Victims.run = run
"""


class Machine:
    """Its services have a name of their own, so that no other test's are asked."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self._name = folder, stack, uuid.uuid4().hex
        # It refuses connections, and once it listens, it leaves them unanswered.
        self.keystone = stack.enter_context(socket.socket())
        self.keystone.bind(("127.0.0.1", 0))

    def _command(self, module, patch=""):
        code = (
            "from nova_uniserver.recovery import health_socket\n"
            f"health_socket.NAME = {self._name!r}\n{patch}\n"
            f"from nova_uniserver.cmd.{module} import main\nraise SystemExit(main())"
        )
        return [sys.executable, "-c", code]

    def start(self, options="", patch=""):
        path, log = self.folder / "nova.conf", self.folder / uuid.uuid4().hex
        path.write_text(
            "[uniserver_auth]\nauth_type = v3password\nuser_id = u\npassword = p\n"
            f"auth_url = http://127.0.0.1:{self.keystone.getsockname()[1]}/v3\n{options}"
        )
        with log.open("w") as output:
            service = subprocess.Popen(
                [*self._command("recovery", patch), "--config-file", path],
                cwd=ROOT,
                env={**os.environ, "HOME": str(self.folder)},
                stdout=output,
                stderr=output,
            )
        self._stack.enter_context(service)
        self._stack.callback(service.kill)
        service.log = log.read_text
        wait_until(lambda: "has started" in service.log() or service.poll(), "a start")
        assert service.poll() is None, service.log()
        return service

    def health(self, *words):
        command = [*self._command("health"), *map(str, words)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert not done.stderr
        return done.returncode, done.stdout


@pytest.fixture
def machine(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Machine(tmp_path, stack)


@pytest.mark.parametrize("options", ["", "[uniserver]\ndry_run = true\n"])
def test_it_passes_while_the_process_runs_though_the_cloud_is_down(machine, options):
    assert machine.health()[0] == 1
    service = machine.start(options)
    wait_until(lambda: "ALERT" in service.log(), "the outage")
    assert machine.health()[0] == 0

    service.kill()
    service.wait()
    assert machine.health()[0] == 1


@releases.TOOZ
def test_two_standbys_with_the_same_options_are_told_apart(machine):
    options = f"[uniserver_recovery]\ncoordination_url = file://{machine.folder}/lock\n"
    first, second = machine.start(options), machine.start(options)
    wait_until(lambda: all("stands by" in s.log() for s in (first, second)), "both")
    assert machine.health()[0] == 0

    first.send_signal(signal.SIGSTOP)
    os.waitpid(first.pid, os.WUNTRACED)
    assert machine.health("--timeout", 0.5)[0] == 1
    assert machine.health("--timeout", 0.5, "--pid", first.pid)[0] == 1
    assert machine.health("--pid", second.pid)[0] == 0

    first.send_signal(signal.SIGCONT)
    assert machine.health()[0] == 0
    first.terminate()
    assert first.wait() == 0
    assert machine.health("--pid", first.pid)[0] == 1
    assert machine.health()[0] == 0


@pytest.mark.parametrize("fault", ["threading.Event().wait()", "raise SystemExit"])
def test_it_fails_when_one_loop_hangs_or_has_ended(machine, fault):
    trigger = machine.folder / "break"
    patch = BREAK.format(path=str(trigger), fault=fault)
    machine.start("[uniserver_recovery]\nhang_timeout = 1\n", patch)
    wait_until(lambda: machine.health()[0] == 0, "health")

    trigger.touch()
    wait_until(lambda: "hangs in uniserver-victims." in machine.health()[1], "the hang")
    assert machine.health()[0] == 1


def test_it_passes_while_the_loops_queue_for_a_keystone_that_hangs(machine):
    machine.keystone.listen()
    machine.start("timeout = 1\n[uniserver_recovery]\nhang_timeout = 2\n")

    # Each connection is one loop's turn at the login, while all the others wait.
    with contextlib.ExitStack() as connections:
        for _ in range(8):
            connections.enter_context(machine.keystone.accept()[0])
            status, text = machine.health()
            assert status == 0, text
