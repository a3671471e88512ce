"""Runs another program, and kills it with all its children when it takes too long."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence


def run(
    command: Sequence[str], timeout: float, text: str = ""
) -> subprocess.CompletedProcess[str] | None:
    """None if it had to be killed."""
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(text, timeout)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            return None
    return subprocess.CompletedProcess(command, process.returncode, *output)
