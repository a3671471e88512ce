"""Notes when each boot of each guest prints to its console."""

import time
from collections.abc import Callable, Collection, Mapping

from tools.benchmarks.polling_watch import PollingWatch
from tools.benchmarks.restart_audit import Boot

_INTERVAL = 0.5
# The Linux guest prints every two seconds.
_PRINTING = 4.0

#: By a boot's id, a number that changes whenever that boot prints.
Output = Mapping[str, int]


class BootWatch(PollingWatch):
    def __init__(self, servers: Collection[str], read: Callable[[str], Output]) -> None:
        super().__init__(_INTERVAL)
        self._read = read
        self._boots: dict[str, dict[str, Boot]] = {each: {} for each in servers}
        self._seen: dict[tuple[str, str], int] = {}

    def boots(self, server: str) -> list[Boot]:
        return list(self._boots[server].values())

    def is_printing(self, server: str) -> bool:
        """Return whether the guest has printed lately, and for some seconds before."""
        return any(
            each.first + _PRINTING < each.last > time.time() - _PRINTING
            for each in self.boots(server)[-1:]
        )

    def _poll(self) -> None:
        for server, boots in self._boots.items():
            for boot, progress in self._read(server).items():
                if self._seen.get((server, boot)) != progress:
                    self._seen[server, boot], now = progress, time.time()
                    boots[boot] = Boot(boots.get(boot, Boot(now, now)).first, now)
