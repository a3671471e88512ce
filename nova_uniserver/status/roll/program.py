"""Runs the operator's program so that it outlives the command, and its result too.

A shell writes the program's exit status into a file, which stays locked for as long as
the shell or the program lives. So a later roll on this machine can tell how it stands.
"""

import fcntl
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery.roll import ProgramState

# Its standard input is the locked file.
_SHELL = ("/bin/sh", "-c", '"$@" 9<&0 </dev/null; echo $? >&0', "nova-uniserver")


class StateFolder:
    """The locks, exit statuses and logs of this user's rolls on this machine."""

    def __init__(self) -> None:
        home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        self.path = Path(home, "nova-uniserver", "roll")
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"{error}; set XDG_STATE_HOME to another folder") from None
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._shown: dict[str, int] = {}

    def lock(self, name: str) -> BinaryIO:
        """Create a file, which is locked until every process has closed it."""
        file = self._file(name, "status").open("xb")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def remove(self, name: str) -> None:
        self._file(name, "status").unlink(missing_ok=True)

    def start(self, name: str, lock: BinaryIO, command: Sequence[str]) -> None:
        """Start a program. Ctrl-C and a lost terminal do not reach it."""
        with self.log(name).open("xb") as log:
            self._children[name] = subprocess.Popen(
                [*_SHELL, *command],
                stdin=lock,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def state(self, name: str) -> tuple[ProgramState, int | None]:
        """Return how the holder of a lock stands, and its exit status if it has one."""
        if child := self._children.get(name):
            child.poll()
        try:
            file = self._file(name, "status").open("rb")
        except FileNotFoundError:
            return ProgramState.UNKNOWN, None
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                state = ProgramState.INTERRUPTED
            except BlockingIOError:
                state = ProgramState.RUNNING
            status = file.read().strip()
        # A daemon that the program has left behind may still hold the lock.
        return (ProgramState.EXITED, int(status)) if status.isdigit() else (state, None)

    def has_started(self, name: str) -> bool:
        """Return whether this process has started the program."""
        return name in self._children

    def new_output(self, name: str, *, ended: bool) -> list[str]:
        """Return the lines that the program has printed since the last call."""
        shown = self._shown.get(name, 0)
        try:
            with self.log(name).open("rb") as file:
                file.seek(shown)
                new = file.read()
        except FileNotFoundError:
            return []
        new = new if ended else new[: new.rfind(b"\n") + 1]
        self._shown[name] = shown + len(new)
        return new.decode(errors="replace").splitlines()

    def log(self, name: str) -> Path:
        return self._file(name, "log")

    def _file(self, name: str, suffix: str) -> Path:
        # The name may come from Nova.
        return self.path / f"{name.replace('/', '_')}.{suffix}"
