"""Runs the programs that show whether the chip still computes correctly."""

import contextlib
import dataclasses
import math
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable
from typing import IO

from nova_uniserver import clock
from nova_uniserver.exception import BadInput

#: Seconds between two calls of the watcher.
POLL = 1.0
#: A run hangs if it takes 1.5 times the duration, and these seconds more.
GRACE = 5.0
_MOST_OUTPUT = 2**20


@dataclasses.dataclass(frozen=True)
class Workload:
    words: tuple[str, ...]
    #: The option that tells it how many whole seconds to run, if it has one.
    time_option: str | None = None

    def __str__(self) -> str:
        return shlex.join(self.words)

    def command(self, seconds: float) -> list[str]:
        time = [self.time_option, str(math.ceil(seconds))] if self.time_option else []
        return [*self.words, *time]


#: Stressors that check their results, each with a worker for each CPU.
DEFAULTS = tuple(
    Workload(
        ("stress-ng", f"--{name}", "0", "--verify", "--abort", "--temp-path", "/tmp"),
        "--timeout",
    )
    for name in ("cpu", "hash", "qsort", "tsearch", "zlib", "memcpy", "vm")
)


class Runner:
    def __init__(self, duration: float, watch: Callable[[], str | None]) -> None:
        """Take a watcher, which describes an abnormality or raises to end the run."""
        self._limit, self._watch = 1.5 * duration + GRACE, watch
        self._next_poll = 0.0

    def repeat(self, workload: Workload, seconds: float) -> str | None:
        """Run the workload until the seconds are over. Describe any abnormality."""
        end, left = clock.monotonic() + seconds, seconds
        while left > 0:
            if fault := self._run(workload, left):
                return fault
            left = end - clock.monotonic()
        return None

    def _run(self, workload: Workload, seconds: float) -> str | None:
        with tempfile.TemporaryFile("a+b", buffering=0) as output:
            try:
                process = subprocess.Popen(
                    workload.command(seconds),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    # The terminal's Ctrl-C must not look like a workload that fails.
                    start_new_session=True,
                )
            except OSError as error:
                raise BadInput(f"{workload} cannot be run: {error.strerror}") from None
            try:
                return self._wait(workload, process, output)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(POLL)

    def _wait(
        self, workload: Workload, process: "subprocess.Popen[bytes]", output: IO[bytes]
    ) -> str | None:
        deadline = clock.monotonic() + self._limit
        while (status := process.poll()) is None:
            if clock.monotonic() > deadline:
                return f"{workload} hangs: it has not ended in {self._limit:g} s"
            if clock.monotonic() >= self._next_poll:
                if fault := self._watch():
                    return fault
                self._next_poll = clock.monotonic() + POLL
            if output.seek(0, os.SEEK_END) > _MOST_OUTPUT:
                output.truncate(0)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(POLL / 10)
        if not status:
            return None
        output.seek(max(0, output.seek(0, os.SEEK_END) - 300))
        words = " ".join(output.read().decode(errors="replace").split())
        how = f"exits with {status}" if status > 0 else f"dies of signal {-status}"
        return f"{workload} {how}: {words or 'no message'}"
