"""Retires the pages that the policy has chosen, and tells the poll how that went.

The poll calls note_errors and settle, which never wait. Only run writes.
"""

import dataclasses
import errno
import functools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nova_uniserver import clock
from nova_uniserver.compute.health.soft_offline import SoftOffline
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.policy.health import cells, judgement
from nova_uniserver.policy.health.cells import FaultMap, Page
from nova_uniserver.policy.health.model import Health, HealthSettings
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

#: Seconds between two attempts at a refused page, and two searches for other retirers.
INTERVAL = 600.0
#: A refusal that may pass counts after so many attempts, so many seconds apart.
ATTEMPTS, PAUSE = 4, 0.5
#: Seconds after which a write that has not returned counts as a refusal.
WRITE_TIMEOUT = 60.0
#: Seconds for which a starting service holds its guests back for the stored pages.
START_TIMEOUT = 10.0
# The page is locked, under I/O or being allocated, or its content finds no room.
_PASSING = (errno.EBUSY, errno.EIO, errno.EAGAIN, errno.ENOMEM)


class _Attempt(NamedTuple):
    #: Empty after a success, and None while there is no verdict.
    refusal: str | None = None
    failures: int = 0
    #: The time of the next attempt, on the monotonic clock.
    due: float = -math.inf


@dataclasses.dataclass
class PageRetirer:
    executor: Executor
    kernel: SoftOffline
    max_pages: int
    #: Whether it leaves the pages to another program that retires them.
    stand_back: bool = True

    def __post_init__(self) -> None:
        #: Pages that have lost data since the boot. To retire a page the kernel copies
        #: it, and reading the bad word there can bring the whole host down.
        self.poisoned: tuple[int, ...] = ()
        self._wanted: Sequence[Page] = ()
        #: Only run changes it, and does so by replacing it.
        self._attempts: dict[int, _Attempt] = {}
        self._rehearsal = FaultMap()
        self._running = threading.Lock()
        self._writing_since = math.inf
        self._detect()

    @property
    def acts(self) -> bool:
        """Return whether a page that the policy chooses is really retired."""
        return self._responsible and not self.executor.dry_run

    def rules(self, settings: HealthSettings) -> HealthSettings:
        """Return the settings to judge by. They take no page for retired in vain."""
        most = self.max_pages if self.acts else 0
        if most == settings.max_pages:
            return settings
        return dataclasses.replace(settings, max_pages=most)

    def restore(self, pages: Sequence[Page], poisoned: tuple[int, ...]) -> None:
        """Retire the stored pages before guests fill them, but do not wait for long."""
        self._wanted, self.poisoned = pages, poisoned
        if pages:
            thread = threading.Thread(target=self.run, daemon=True)
            thread.start()
            thread.join(START_TIMEOUT)

    def note_errors(self, errors: Sequence[ErrorCount]) -> None:
        """Take a poll's errors, before the policy chooses pages for them."""
        if lost := [page for each in errors for page in self._lost_pages(each)]:
            # Only older ones are dropped, since the policy may choose any of these.
            old = self.poisoned
            kept = {*old[-cells.MAX_CELLS :], *(p.address for p in self._wanted)}
            older = (each for each in old if each in kept)
            self.poisoned = tuple(dict.fromkeys((*older, *lost)))
        if self.executor.dry_run:
            seen = cells.observe(self._rehearsal, errors, 0, self.max_pages)
            self._rehearsal = seen.faults

    def settle(
        self, health: Health, now: float, settings: HealthSettings
    ) -> tuple[Health, bool]:
        """Return the health with the attempts' outcomes, and whether run has work."""
        for page in health.faults.pages if self.acts else ():
            refusal = self._refusal(page.address)
            if refusal is not None and bool(refusal) != page.refused:
                health = judgement.after_retiring(
                    health, page.address, refusal, now, settings
                )
        wanted = (*health.faults.pages, *self._rehearsal.pages)
        changed, self._wanted = wanted != self._wanted, wanted
        return health, changed

    def status(self, pages: Iterable[Page]) -> dict[str, list[Page]]:
        """Sort pages into retired, refused and waiting ones."""
        found: dict[str, list[Page]] = {"retired": [], "refused": [], "waiting": []}
        for page in pages:
            refusal = self._refusal(page.address)
            name = "waiting" if refusal is None else "refused" if refusal else "retired"
            found[name].append(page)
        return found

    def run(self) -> float:
        """Try each page that is due, and return the seconds until the next one is."""
        with self._running:
            if clock.monotonic() - self._detected >= INTERVAL:
                self._detect()
            wanted = {each.address: each for each in self._wanted}
            self._attempts = {a: x for a, x in self._attempts.items() if a in wanted}
            soonest = clock.monotonic() + INTERVAL
            for address, page in wanted.items() if self._responsible else ():
                if address not in self.poisoned:
                    last = self._attempts.get(address, _Attempt())
                    if last.due <= clock.monotonic():
                        last = self._attempt(page, last)
                        self._attempts = self._attempts | {address: last}
                    soonest = min(soonest, last.due)
            return max(0.0, soonest - clock.monotonic())

    def _lost_pages(self, error: ErrorCount) -> list[int]:
        """Return the pages that may hold the data which this error has lost."""
        if error.severity is Severity.CORRECTED:
            return []
        if error.place and (address := error.place.address) is not None:
            return [address // cells.PAGE_SIZE * cells.PAGE_SIZE]
        # A faulty page that is still in use is the likeliest place.
        in_use = [each.address for each in self._wanted if each.refused]
        return in_use if error.component is Component.MEMORY else []

    def _detect(self) -> None:
        """Find out who retires pages. Another program may start or stop at any time."""
        obstacle = self.kernel.why_impossible() if self.max_pages else "max_pages is 0"
        other = self.kernel.other_retirer() if self.stand_back or obstacle else ""
        us = "nobody, because of dry_run" if self.executor.dry_run else "nova-uniserver"
        #: Who retires pages here, or why nobody does.
        self.retirer = other or (f"nobody, because {obstacle}" if obstacle else us)
        self._responsible = not (other or obstacle)
        self._detected = clock.monotonic()

    def _refusal(self, address: int) -> str | None:
        refusal = self._attempts.get(address, _Attempt()).refusal
        hangs = clock.monotonic() - self._writing_since > WRITE_TIMEOUT
        if refusal is None and hangs and address not in self.poisoned:
            return f"the kernel has given no answer in {WRITE_TIMEOUT:g} s"
        return refusal

    def _attempt(self, page: Page, last: _Attempt) -> _Attempt:
        name = f"page {page.address:#x}" + (f" of {page.part!r}" if page.part else "")
        self._writing_since = clock.monotonic()
        try:
            done = self.executor.run(
                functools.partial(self._write, page.address),
                Kind.RETIRED,
                "retire",
                f"{name}, because it has had errors",
                reason="faulty_page",
            )
        # privsep has exceptions of its own, and each leaves the page in use.
        except Exception as error:
            failures, now = last.failures + 1, clock.monotonic()
            if failures < ATTEMPTS and getattr(error, "errno", None) in _PASSING:
                return _Attempt(last.refusal, failures, now + PAUSE)
            refusal = f"retiring it fails: {getattr(error, 'strerror', None) or error}"
            if not last.refusal:
                text = f"keeps {name} in use, because {refusal}"
                self.executor.report(Kind.REFUSED, text, reason="page_refused")
            return _Attempt(refusal, ATTEMPTS, now + INTERVAL)
        finally:
            self._writing_since = math.inf
        return _Attempt("" if done else None, due=math.inf)

    def _write(self, address: int) -> None:
        if pool := self.kernel.retire(address):
            text = (
                f"has one page fewer in the pool {pool}, and cannot replace it; "
                "restart nova-compute, so that Nova counts its huge pages again"
            )
            self.executor.report(Kind.FAULT, text, reason="huge_page_lost")
