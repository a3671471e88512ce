"""Gives each fence a thread, so that a BMC that hangs holds up no other."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Sequence

from nova_uniserver.exception import Deposed
from nova_uniserver.recovery import WHO
from nova_uniserver.recovery.fencing.fence import SuspectHost
from nova_uniserver.reporting.outage import Outage


@dataclasses.dataclass
class _FenceThread:
    suspect: SuspectHost
    outage: Outage
    began: float
    retry: bool
    ended: float = math.inf


@dataclasses.dataclass
class FenceThreads:
    fence: Callable[[SuspectHost], None]
    retry_interval: float
    on_end: Callable[[], None]
    _jobs: dict[str, _FenceThread] = dataclasses.field(default_factory=dict)

    def due(self, host: str, seen: float, *, new_order: bool) -> bool:
        """Never on a look that is older than the last try's end."""
        job = self._jobs.get(host)
        return not job or seen - job.ended > (0 if new_order else self.retry_interval)

    def on_order(self, host: str, given: float) -> bool:
        """Whether its last try began with the order that was first seen then."""
        job = self._jobs.get(host)
        return bool(job and job.suspect.order and job.began >= given)

    def since(self, host: str, seen: float) -> bool:
        """Whether a fence may have changed its marks since that look."""
        return host in self._jobs and self._jobs[host].ended >= seen

    def running(self) -> list[SuspectHost]:
        return [job.suspect for job in self._open()]

    def fresh(self, seconds: float) -> bool:
        """Whether a first try is under way, and for no longer than this."""
        now = time.monotonic()
        return any(not job.retry and now - job.began < seconds for job in self._open())

    def forget(self, host: str) -> None:
        if not self.since(host, math.inf):
            self._jobs.pop(host, None)

    def begin(self, suspects: Sequence[SuspectHost]) -> None:
        jobs = {each.service.host: self._job(each) for each in suspects}
        self._jobs = self._jobs | jobs
        for host, job in jobs.items():
            name = f"uniserver-fence-{host}"
            threading.Thread(
                target=self._run, args=[job], name=name, daemon=True
            ).start()

    def _job(self, suspect: SuspectHost) -> _FenceThread:
        host = suspect.service.host
        last = self._jobs.get(host)
        outage = last.outage if last else Outage(WHO, f"fence host {host}", host=host)
        return _FenceThread(
            suspect, outage, time.monotonic(), bool(last and not suspect.order)
        )

    def _open(self) -> list[_FenceThread]:
        return [job for job in list(self._jobs.values()) if job.ended == math.inf]

    def _run(self, job: _FenceThread) -> None:
        try:
            self.fence(job.suspect)
        except Deposed:
            pass
        except Exception as error:
            job.outage.failed(error)
        else:
            job.outage.worked()
        finally:
            job.ended = time.monotonic()
            self.on_end()
