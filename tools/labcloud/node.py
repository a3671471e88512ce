"""One machine of the lab: a set of namespaces, held by its first process.

The namespaces have no names and their mounts are private, so all of it ends
with that process. Its name tells the lab and the node, which is how we find it
again, also after a crash that left no files.
"""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from tools.labcloud.plan import BIN, HOME, MODULES, ROOT, LabError
from tools.labcloud.units import Unit
from tools.labcloud.waiting import until

_MARK = f"uniserver-lab {HOME} "
# Nothing of the caller's, whose proxies and OS_ variables would mislead the services.
ENVIRONMENT = {
    "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "HOME": "/run",
    "PYTHONPATH": f"{ROOT}:{MODULES}",
    "OPENBLAS_NUM_THREADS": "1",
    # Or setproctitle overwrites the environment that /proc shows.
    "SPT_NOENV": "1",
}
# What Nova's daemons log once they take requests, and what our own does.
_STARTED = rb"Join ServiceGroup|The recovery service has started"

Command = Sequence[str | Path]


def running() -> dict[str, int]:
    """Return the first process of each node that is on."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            name = os.fsdecode(path.read_bytes().partition(b"\0")[0])
            if name.startswith(_MARK) and " " not in name.removeprefix(_MARK):
                found[name.removeprefix(_MARK)] = int(path.parent.name)
    return found


def has_power(name: str) -> bool:
    """Return whether it is on. Like cut_power(), this works inside another node."""
    return _press(name, b"")


def cut_power(name: str) -> None:
    _press(name, b"0")


def _switch(name: str) -> Path:
    """Return the pipe from which a byte ends the node's first process."""
    return HOME / name / "power"


def _press(name: str, data: bytes) -> bool:
    try:
        switch = os.open(_switch(name), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    os.write(switch, data)
    os.close(switch)
    return True


class Node:
    #: The systemd units of those of its services that have one.
    units: ClassVar[Mapping[str, Unit]] = {}

    def __init__(self, name: str) -> None:
        self.name, self.home = name, HOME / name

    @property
    def on(self) -> bool:
        return self.name in running()

    @property
    def pid(self) -> int:
        try:
            return running()[self.name]
        except KeyError:
            raise LabError(f"{self.name} is off") from None

    def power_on(self) -> None:
        self.home.mkdir(parents=True, exist_ok=True)
        for stale in self.home.glob("*.pid"):
            stale.unlink()
        switch = _switch(self.name)
        switch.unlink(missing_ok=True)
        os.mkfifo(switch)
        # With SIGCHLD ignored, the kernel reaps the node's orphans.
        init = 'trap "" CHLD; exec -a "$0" head -c 1 <>"$1"'
        unshare = "setsid -f unshare --fork --pid --mount-proc --net --uts --ipc"
        self._run([*unshare.split(), "bash", "-c", init, _MARK + self.name, switch])
        with self._blaming("setup"):
            until(lambda: self.on, f"{self.name} to power on", timeout=20)
        self.run([Path(__file__).with_name("isolate.sh"), self.name, HOME, ROOT])

    def power_off(self) -> None:
        if not self.on:
            return
        pid = self.pid
        os.kill(pid, signal.SIGKILL)

        def gone() -> bool:
            # The first process ends only after all the others.
            with contextlib.suppress(OSError):
                return ") Z " in Path(f"/proc/{pid}/stat").read_text()
            return True

        until(gone, f"the processes of {self.name} to end", timeout=60)

    def freeze(self) -> None:
        """Freeze every process. The kernel goes on accepting connections."""
        self._signal_all("STOP")

    def thaw(self) -> None:
        self._signal_all("CONT")

    def inside(self, command: Command) -> Command:
        """Return the command line that runs a command on this node."""
        spaces = ["--mount", "--pid", "--net", "--uts", "--ipc"]
        return ["nsenter", f"--target={self.pid}", *spaces, *command]

    def run(
        self, command: Command, log: str = "setup", env: Mapping[str, str] | None = None
    ) -> None:
        self._run(self.inside(command), log, env)

    def output(self, command: Command) -> str | None:
        """Run a command and return its output, or None if it fails."""
        done = subprocess.run(
            self.inside(command), env=ENVIRONMENT, capture_output=True, text=True
        )
        return None if done.returncode else done.stdout

    def attach(self, command: Command) -> int:
        """Run a command on the caller's terminal, and return its exit status."""
        return subprocess.call(self.inside(command), env=ENVIRONMENT)

    def ip(self, *arguments: str) -> None:
        """Run ip in the node's network. Process ids in arguments are the machine's."""
        self._run(["nsenter", f"--target={self.pid}", "--net", "ip", *arguments])

    def spawn(
        self,
        service: str,
        command: Command,
        env: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        """Start a daemon as a child of the node's first process."""
        pidfile = self._pidfile(service)
        pidfile.unlink(missing_ok=True)
        if (release := self._release(service)).exists():
            paths = f"{release.resolve()}:{ENVIRONMENT['PYTHONPATH']}"
            env = {**(env or {}), "PYTHONPATH": paths}
        record = 'echo $$ >"$0.new" && mv "$0.new" "$0" && exec "$@"'
        detached: Command = ["setsid", "-f", "sh", "-c", record, pidfile, *command]
        self._run(self.inside(detached), service, env, descriptors)
        until(pidfile.exists, f"{service} to start")

    def install(self, service: str, release: Path | None) -> None:
        """From its next start, run a service from this folder, or from the checkout."""
        self.home.mkdir(exist_ok=True)
        self._release(service).unlink(missing_ok=True)
        if release:
            self._release(service).symlink_to(release)

    def start_nova(self, service: str, command: Command) -> None:
        """Start a daemon that reads nova.conf, and wait until it takes requests."""
        self.start_until_logged(service, command, _STARTED)

    def start_until_logged(self, service: str, command: Command, line: bytes) -> None:
        """Start a daemon, and wait until it logs a line that matches."""
        log, pattern = self.log(service), re.compile(line)
        log.touch()
        start = log.stat().st_size
        self.spawn(service, command)
        self.await_service(service, lambda: pattern.search(log.read_bytes(), start))

    def service_pid(self, service: str) -> int | None:
        """Return the service's process id on the node, or None if it does not run."""
        with contextlib.suppress(OSError, LabError):
            pid = int(self._pidfile(service).read_text())
            return pid if Path(f"/proc/{self.pid}/root/proc/{pid}").exists() else None
        return None

    def stop(self, service: str, *, cleanly: bool = True) -> None:
        """Stop a service as systemd would, or kill it at once."""
        if not (pid := self.service_pid(service)):
            return

        def await_end(timeout: float) -> None:
            until(lambda: not self.service_pid(service), f"{service} to stop", timeout)

        unit, group = self.units.get(service, Unit()), f"-{pid}"
        if cleanly:
            target = str(pid) if unit.kill_mode == "mixed" else group
            self.run(["kill", f"-{unit.kill_signal}", "--", target])
            with contextlib.suppress(LabError):
                await_end(unit.stop_timeout)
        overdue = cleanly and self.service_pid(service)
        # This fails if nothing of the service is left.
        self.output(["kill", "-KILL", "--", group])
        with self._blaming(service):
            await_end(60)
            if overdue:
                raise LabError(f"{service} took over {unit.stop_timeout:g} s to stop")

    def signal(self, service: str, name: str) -> None:
        """Send a signal, such as STOP, to all of a service's processes."""
        self.run(["kill", f"-{name}", "--", f"-{self.service_pid(service)}"])

    def await_service(self, service: str, ready: Callable[[], object]) -> None:
        def check() -> object:
            if not self.service_pid(service):
                raise LabError(f"{service} on {self.name} has ended")
            return ready()

        with self._blaming(service):
            until(check, f"{service} on {self.name}")

    def listens(self, port: int) -> bool:
        return bool(self.output(["ss", "-Hltn", f"sport = :{port}"]))

    def log(self, service: str) -> Path:
        return self.home / f"{service}.log"

    def _signal_all(self, name: str) -> None:
        # Outside the node this would reach every process of the machine.
        inside = 'read -rd "" first </proc/1/cmdline; [[ $first == "$0" ]]'
        self.run(["bash", "-c", f"{inside} && kill -{name} -1", _MARK + self.name])

    def _release(self, service: str) -> Path:
        return self.home / f"{service}.release"

    def _pidfile(self, service: str) -> Path:
        return self.home / f"{service}.pid"

    def _run(
        self,
        command: Command,
        log: str = "setup",
        env: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        with self.log(log).open("a") as file, self._blaming(log):
            status = subprocess.call(
                command,
                env={**ENVIRONMENT, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                pass_fds=descriptors,
            )
            if status:
                raise LabError(f"a step of {log} on {self.name} failed")

    @contextlib.contextmanager
    def _blaming(self, log: str) -> Iterator[None]:
        try:
            yield
        except LabError as error:
            raise LabError(f"{error}; read {self.log(log)}") from None
