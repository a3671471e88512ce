"""Runs the search for a host's margins and their validation, on the host itself."""

import contextlib
import dataclasses
import datetime
import logging
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from nova_uniserver import programs
from nova_uniserver.compute.margins import progress_file
from nova_uniserver.compute.margins.guards import Guard, Stopped
from nova_uniserver.compute.margins.hardware import ErrorWatch
from nova_uniserver.compute.margins.workloads import Runner, Workload
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.power import characterization as policy
from nova_uniserver.policy.power.characterization import Level, Point, Progress
from nova_uniserver.reporting.text import printable

LOG = logging.getLogger(__name__)

_SET_TIMEOUT = 60
_RESTORE_ATTEMPTS = 3


@dataclasses.dataclass
class Procedure:
    progress: Progress
    path: Path
    set_command: Sequence[str]
    workloads: Sequence[Workload]
    sources: SourceSettings
    guard: Guard

    def characterize(self) -> None:
        """Find the extended voltage of each point that has none yet."""
        self._begin()
        for point in self.progress.points:
            if self._levels_left(point):
                self._search(point)
        for point in self.progress.points:
            if not point.limit_found:
                LOG.warning(
                    "%s MHz has passed down to the floor, so its limit may be lower",
                    point.mhz,
                )
        ErrorWatch(self.sources).warn_if_blind()

    def validate(self, goal: float) -> bool:
        """Test the points in turn, for the goal's seconds. Return whether all pass."""
        if self._begin():
            return False
        errors = ErrorWatch(self.sources)
        while left := policy.validation_left(self.progress, goal):
            level = max(left, key=left.__getitem__)
            seconds = min(left[level], self.progress.duration)
            workload = random.choice(self.workloads)
            self._announce(level, workload, _time(sum(left.values())))
            with self._returning_to_nominal(self.progress.point(level.mhz)):
                self._enter(level)
                if not self._passes(level, workload, seconds, errors):
                    return False
                self.progress = policy.validated(self.progress, level, seconds)
        errors.warn_if_blind()
        return True

    def _begin(self) -> bool:
        """Return to nominal voltages. Return whether the last run died below them."""
        died = False
        if level := self.progress.testing:
            point = self.progress.point(level.mhz)
            died = level != point.nominal
            verdict = "counts as failed" if died else "is nominal, and is tested again"
            LOG.warning("The last run died at %s, which %s", _name(level), verdict)
            # A kill leaves the voltage low, and that is worst if guests have come.
            with self._returning_to_nominal(point):
                self.progress = policy.failed(self.progress, level)
        self.guard.check()
        progress_file.save(self.path, self.progress)
        for point in self.progress.points:
            self._set(point.nominal)
        ErrorWatch(self.sources).warn_if_blind()
        return died

    def _search(self, point: Point) -> None:
        errors = ErrorWatch(self.sources)
        with self._returning_to_nominal(point):
            for level in self._levels_left(point):
                runs = len(self.workloads) * sum(
                    len(self._levels_left(each)) for each in self.progress.points
                )
                self._enter(level)
                for done, workload in enumerate(self.workloads):
                    left = _time((runs - done) * self.progress.duration)
                    self._announce(level, workload, f"at most {left}")
                    if not self._passes(
                        level, workload, self.progress.duration, errors
                    ):
                        return
                self.progress = policy.passed(self.progress, level)

    def _levels_left(self, point: Point) -> list[Level]:
        return policy.levels_left(self.progress, self.progress.point(point.mhz))

    def _enter(self, level: Level) -> None:
        """Set the level, once a crash there would be on record."""
        self.guard.check()
        progress_file.save(self.path, dataclasses.replace(self.progress, testing=level))
        self._set(level)

    def _passes(
        self, level: Level, workload: Workload, seconds: float, errors: ErrorWatch
    ) -> bool:
        """Run one workload, and record a failure."""

        def watch() -> str | None:
            self.guard.check()
            return errors.glance()

        try:
            fault = Runner(self.progress.duration, watch).repeat(workload, seconds)
            # A service manager sends its signal to the workload as well.
            self.guard.check_signals()
            if not fault:
                self.guard.check()
        except Stopped:
            if fault := errors.glance():
                self._fail(level, fault)
            raise
        if fault := fault or errors.conclude():
            self._fail(level, fault)
        return not fault

    def _fail(self, level: Level, fault: str) -> None:
        self.progress = policy.failed(self.progress, level)
        if level == self.progress.point(level.mhz).nominal:
            raise BadInput(
                f"{_name(level)} is the nominal voltage and already fails, so there is "
                f"no result: {printable(fault)}"
            )
        LOG.warning("%s fails: %s", _name(level), printable(fault))

    @contextlib.contextmanager
    def _returning_to_nominal(self, point: Point) -> Iterator[None]:
        """End at the nominal voltage, and only then record that no level is tested."""
        try:
            yield
        finally:
            try:
                self._restore(point)
            finally:
                progress_file.save(self.path, self.progress)

    def _restore(self, point: Point) -> None:
        for _ in range(_RESTORE_ATTEMPTS):
            if not (fault := self._try_to_set(point.nominal)):
                return
        raise BadInput(
            f"the nominal voltage is NOT restored; set it, or reboot the host: {fault}"
        )

    def _set(self, level: Level) -> None:
        if fault := self._try_to_set(level):
            raise BadInput(fault)

    def _try_to_set(self, level: Level) -> str | None:
        name = f"--set-command for {_name(level)}"
        try:
            done = programs.run([*self.set_command, *map(str, level)], _SET_TIMEOUT)
        except OSError as error:
            return f"{name} cannot be run: {error.strerror}"
        if done is None:
            return f"{name} has not ended in {_SET_TIMEOUT} s"
        words = printable(done.stderr.strip()[-200:]) or "no message"
        return (
            f"{name} exits with {done.returncode}: {words}" if done.returncode else None
        )

    def _announce(self, level: Level, workload: Workload, left: str) -> None:
        LOG.info("%s, %s left: %s", _name(level), left, printable(str(workload)))


def _name(level: Level) -> str:
    return f"{level.mhz} MHz at {level.mv} mV"


def _time(seconds: float) -> str:
    return str(datetime.timedelta(seconds=math.ceil(seconds)))
