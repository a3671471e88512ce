"""Speeds a machine's time up: each poll jumps to the next moment that matters."""

import threading
import time
from collections.abc import Iterable, Sequence

from nova_uniserver.demo.machine import Machine
from nova_uniserver.policy.errors import ErrorCount

Moment = tuple[float, Sequence[ErrorCount]]


class Playback:
    def __init__(
        self, machine: Machine, start: float, moments: Iterable[Moment]
    ) -> None:
        self._machine, self._moments = machine, iter(moments)
        self.now = start
        self.playing = False
        #: Set once playing has stopped and the last moment has been judged.
        self.over = threading.Event()
        machine.clock = self._tick

    def halt(self) -> None:
        self.playing = False
        self.over.set()

    def _tick(self) -> float:
        if self.playing:
            moment = next(self._moments, None)
            if moment is None:
                self.halt()
            else:
                self.now, errors = moment
                self._machine.suffer(*errors)
        else:
            # Its polls are set up for playing, and would take the processor from Nova.
            time.sleep(0.3)
        return self.now
