"""Parking in the chaos benchmark. The lab, not the product, says which host is off."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures

from keystoneauth1.exceptions import ClientException

from tools.labcloud.client import Client
from tools.labcloud.control import Control
from tools.labcloud.host import Host
from tools.labcloud.plan import Options

_OPTIONS: Options = {
    "uniserver_power": {
        "enabled": True,
        "interval": 2,
        "smoothing_time": 5,
        "min_on_time": 10,
        "max_cycles_per_day": 1000,
        "empty_timeout": 90,
        "off_timeout": 90,
        "wake_timeout": 180,
        "retry_interval": 15,
        "wake_test_interval": 90,
    }
}


class Parking:
    def __init__(self, control: Control, hosts: Sequence[Host]) -> None:
        self._control, self._hosts = control, hosts
        self._admin = Client(control.plan)
        #: Each host that was forced down while parked, with the time of its shutdown.
        self._forced_down: set[tuple[str, float]] = set()

    def turn(self, *, on: bool) -> None:
        self._control.stop_recovery()
        self._control.configure_recovery(_OPTIONS if on else {})
        self._control.start_recovery()

    def counts(self) -> dict[str, int]:
        return {
            "parks": sum(len(each.bmc.shutdowns()) for each in self._hosts),
            "wakes": sum(len(each.bmc.wakes()) for each in self._hosts),
        }

    def fenced(self) -> set[tuple[str, float]]:
        """Return the shutdowns after which the host was fenced before its wake."""
        found = set(self._forced_down)
        for host in self._hosts:
            for began in host.bmc.shutdowns():
                ended = min((t for t in host.boots() if t > began), default=math.inf)
                if any(began <= cut <= ended for cut in host.bmc.cuts()):
                    found.add((host.name, began))
        return found

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch Nova, because the fence of a host that reads off cuts no power."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(1):
                for host in self._hosts:
                    with contextlib.suppress(ClientException):
                        self._look_at(host)

        with futures.ThreadPoolExecutor(1) as pool:
            job = pool.submit(watch)
            try:
                yield
            finally:
                done.set()
            job.result()

    def _look_at(self, host: Host) -> None:
        if host.on or not (host.parked_mark.exists() and host.bmc.shutdowns()):
            return
        boots = host.boots()
        if self._admin.service(host.name)["forced_down"] and host.boots() == boots:
            self._forced_down.add((host.name, host.bmc.shutdowns()[-1]))
            # Nobody wakes a fenced host, so the benchmark must start it.
            host.parked_mark.unlink(missing_ok=True)
