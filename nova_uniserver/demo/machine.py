"""A pretend machine, with what outlasts the compute service that runs on it."""

import collections
import dataclasses
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nova.compute import power_state

from nova_uniserver.compat import embedded
from nova_uniserver.compute.manager import UniServerComputeManager
from nova_uniserver.demo.fake_bmc import FakeBmc
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.sources.base import Cursor, Reading, add_up


class PlayedLog:
    """A source of a real log's errors. Unlike the hypervisor, it knows their places."""

    name = "log"
    survives_reboot = True

    def __init__(self) -> None:
        self._errors: list[ErrorCount] = []

    def add(self, errors: Iterable[ErrorCount]) -> None:
        self._errors += errors

    def totals(self) -> Sequence[ErrorCount]:
        return add_up(self._errors)

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        end = len(self._errors)
        return Reading(
            self._errors[cursor["end"] if cursor else end : end], {"end": end}
        )


class Machine:
    #: Both from when its service first starts.
    bmc: FakeBmc
    manager: Any

    def __init__(self, name: str, vcpus: int = 8, cell: str = "cell1") -> None:
        self.name, self.vcpus, self.cell = name, vcpus, cell
        self.clock: Callable[[], float] = time.time
        #: The time when the clock was last read.
        self.monotonic = 0.0
        #: None unless a log is played on it.
        self.log: PlayedLog | None = None
        self.guests: dict[str, Any] = {}
        self._lock = threading.Lock()
        self.boot()

    def boot(self) -> None:
        self.boot_id = str(uuid.uuid4())
        self._totals = collections.Counter[tuple[Component, Severity]]()

    def running(self) -> set[str]:
        """Return the servers whose guest runs, even if the machine is cut off."""
        guests = list(self.guests.items()) if self.bmc.on else []
        return {uuid for uuid, guest in guests if guest.state == power_state.RUNNING}

    def lose_guests(self) -> None:
        for guest in self.guests.values():
            guest.state = power_state.SHUTDOWN

    def suffer(self, *errors: ErrorCount) -> None:
        with self._lock:
            for error in errors:
                self._totals[error.component, error.severity] += error.count

    def now(self) -> float:
        self.monotonic = self.clock()
        return self.monotonic

    def driver(self, virtapi: Any) -> "MachineDriver":
        return MachineDriver(virtapi, self)

    def halt_service(self) -> None:
        """End the service's own work at once, as when it is killed."""
        self.manager.agent.halt()

    def get_connection(self) -> object:
        """Return the machine, which stands in for libvirt's connection."""
        return self

    def getErrorsUniserver(self) -> list[dict[str, Any]]:
        with self._lock:
            return [
                {"component": component, "severity": severity, "count": count}
                for (component, severity), count in self._totals.items()
            ]


class MachineDriver(embedded.FakeDriver):
    """Nova's fake driver, but a guest that migrates really leaves."""

    def __init__(self, virtapi: Any, machine: Machine) -> None:
        self.vcpus = machine.vcpus
        super().__init__(virtapi)
        self.machine, self.instances = machine, machine.guests

    def init_host(self, host: str) -> None:
        self.name_node(host)
        self._host = self.machine

    def spawn(self, *args: Any, **kwargs: Any) -> None:
        super().spawn(*args, **kwargs)
        self.machine.bmc.show(self.machine.running())

    def destroy(self, *args: Any, **kwargs: Any) -> None:
        super().destroy(*args, **kwargs)
        self.machine.bmc.show(self.machine.running())

    def live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        post_method: Callable[..., None],
        recover_method: Callable[..., None],
        block_migration: bool = False,
        migrate_data: Any = None,
    ) -> None:
        self.destroy(context, instance, None)
        post_method(context, instance, dest, block_migration, migrate_data)


class MachineManager(UniServerComputeManager):
    """Takes the time and the boot id from the pretend machine."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.driver.machine.manager = self
        if log := self.driver.machine.log:
            self.settings = dataclasses.replace(self.settings, linux_sources=[log])

    def now(self) -> float:
        return float(self.driver.machine.now())

    def monotonic(self) -> float:
        return float(self.driver.machine.monotonic)

    def boot_id(self) -> str:
        return str(self.driver.machine.boot_id)
