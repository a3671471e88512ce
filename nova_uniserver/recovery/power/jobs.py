"""Runs parking's slow calls in threads, so that no host or device delays another."""

import dataclasses
import math
import threading
from collections.abc import Callable

from nova_uniserver import clock
from nova_uniserver.exception import BadInput, Deposed, Refused, Unreachable
from nova_uniserver.policy.power.cycle import CycleStep, Job
from nova_uniserver.recovery.fencing.agents import AgentFailed
from nova_uniserver.reporting import events

_AT_ONCE = 16


class Postponed(Exception):
    """A job has done nothing, and counts as not begun."""


@dataclasses.dataclass
class _Run:
    state: Job
    ended: float = math.inf


class Jobs:
    """Knows each job by its host, the start of that host's stage, and its step."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._runs: dict[tuple[str, float, CycleStep], _Run] = {}

    def state(self, host: str, since: float, step: CycleStep) -> Job:
        run = self._runs.get((host, since, step))
        return run.state if run else Job()

    def forget(self, host: str) -> None:
        """Drop the host's jobs that have ended."""
        runs = self._runs.items()
        self._runs = {k: r for k, r in runs if k[0] != host or r.ended == math.inf}

    def start(
        self,
        host: str,
        since: float,
        step: CycleStep,
        job: Callable[[], None],
        again_after: float = 0.0,
    ) -> None:
        """Begin a job, unless it runs, has just ended, or must wait for its turn."""
        last = self._runs.get((host, since, step))
        if last and clock.monotonic() - last.ended < again_after:
            return
        if sum(each.ended == math.inf for each in self._runs.values()) < _AT_ONCE:
            run = self._runs[host, since, step] = _Run(Job(begun=True))
            name = f"uniserver-parking-{host}"
            threading.Thread(None, self._run, name, (run, job), daemon=True).start()

    def _run(self, run: _Run, job: Callable[[], None]) -> None:
        state = Job()
        try:
            job()
            state = Job(True, True)
        except (AgentFailed, BadInput) as error:
            state = Job(True, True, str(error))
        except (Postponed, Deposed, Refused, Unreachable):
            pass
        except Exception as error:
            events.LOG.exception("Traceback of a fault in parking:")
            state = Job(True, True, type(error).__name__)
        run.state, run.ended = state, clock.monotonic()
        if state.done:
            self._on_end()
