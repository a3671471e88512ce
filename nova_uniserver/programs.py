"""Runs another program, and kills it with all its children when it takes too long."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence

# Seconds. A program that hangs in the kernel, or that sudo runs, may outlive its kill.
_DYING = 1.0


def run(
    command: Sequence[str], timeout: float, text: str = ""
) -> subprocess.CompletedProcess[str] | None:
    """Run a command with the text as its input. Return None if it timed out."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    if output := _communicate(process, timeout, text):
        return subprocess.CompletedProcess(command, process.returncode, *output)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    _communicate(process, _DYING)
    return None


def _communicate(
    process: "subprocess.Popen[str]", timeout: float, text: str | None = None
) -> tuple[str, str] | None:
    try:
        return process.communicate(text, timeout)
    except Exception as error:
        # Under eventlet it is another class than subprocess.TimeoutExpired.
        if type(error).__name__ == "TimeoutExpired":
            return None
        raise
