"""A pretend machine, with what outlasts the compute service that runs on it."""

import collections
import errno
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from nova.compute import power_state

from nova_uniserver.compat import embedded
from nova_uniserver.compute.manager import UniServerComputeManager
from nova_uniserver.demo.fake_bmc import FakeBmc
from nova_uniserver.policy.errors import Component, ErrorCount, Severity


class Machine:
    #: Both from when its service first starts.
    bmc: FakeBmc
    manager: Any

    def __init__(self, name: str, vcpus: int = 8, cell: str = "cell1") -> None:
        self.name, self.vcpus, self.cell = name, vcpus, cell
        #: The true time, and by how many seconds the machine's wall clock is ahead.
        self.clock: Callable[[], float] = time.time
        self.clock_error = 0.0
        #: The true time when the wall clock was last read.
        self.monotonic = 0.0
        self.guests: dict[str, Any] = {}
        #: Servers whose live migration does not converge.
        self.restless: set[str] = set()
        #: Servers whose snapshot hangs, and those whose snapshot fails.
        self.slow_disks: set[str] = set()
        self.bad_disks: set[str] = set()
        #: Without it, the service falls back to the Linux sources.
        self.has_error_call = True
        self.polls = 0
        self._changed = threading.Condition()
        self._verdicts: dict[str, bool | None] = {}
        self.copying: set[str] = set()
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
        with self._changed:
            for error in errors:
                self._totals[error.component, error.severity] += error.count

    def now(self) -> float:
        self.polls += 1
        self.monotonic = self.clock()
        return self.monotonic + self.clock_error

    def get_connection(self) -> object:
        """Return the machine, which stands in for libvirt's connection."""
        return self if self.has_error_call else object()

    def getErrorsUniserver(self) -> list[dict[str, Any]]:
        with self._changed:
            return [
                {"component": component, "severity": severity, "count": count}
                for (component, severity), count in self._totals.items()
            ]

    def copy_memory(self, server: str) -> bool | None:
        """Block until a live migration gets through, fails, or loses its service."""
        with self._changed:
            self.copying.add(server)
            self._changed.wait_for(
                lambda: server not in self.restless or server in self._verdicts
            )
            self.copying.remove(server)
            self._changed.notify_all()
            return self._verdicts.pop(server, True)

    def read_disk(self, server: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: server not in self.slow_disks)
        if server in self.bad_disks:
            raise OSError(errno.EIO, "The disk cannot be read")

    def end_migration(self, server: str, *, completed: bool) -> None:
        with self._changed:
            if server in self.copying:
                self._verdicts[server] = completed
                self._changed.notify_all()

    def orphan_migrations(self) -> None:
        """End the copies without telling anybody, as when the service is killed."""
        with self._changed:
            self._verdicts.update(dict.fromkeys(self.copying))
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self.copying)

    def calm_down(self) -> None:
        """Let every migration converge, and every snapshot end."""
        with self._changed:
            self.restless.clear()
            self.slow_disks.clear()
            self._changed.notify_all()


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

    def resume_state_on_host_boot(
        self, context: Any, instance: Any, network_info: Any, *args: Any
    ) -> None:
        self.power_on(context, instance, network_info)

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
        completed = self.machine.copy_memory(instance.uuid)
        if completed:
            self.destroy(context, instance, None)
            post_method(context, instance, dest, block_migration, migrate_data)
        elif completed is not None:
            recover_method(
                context, instance, dest, migrate_data, migration_status="cancelled"
            )

    def live_migration_abort(self, instance: Any) -> None:
        self.machine.end_migration(instance.uuid, completed=False)

    def live_migration_force_complete(self, instance: Any) -> None:
        self.machine.end_migration(instance.uuid, completed=True)

    def snapshot(
        self, context: Any, instance: Any, image_id: str, update_task_state: Any
    ) -> None:
        self.machine.read_disk(instance.uuid)
        super().snapshot(context, instance, image_id, update_task_state)

    def migrate_disk_and_power_off(
        self, context: Any, instance: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.power_off(instance)


class MachineManager(UniServerComputeManager):
    """Takes the time and the boot id from the pretend machine."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.driver.machine.manager = self

    def now(self) -> float:
        return float(self.driver.machine.now())

    def monotonic(self) -> float:
        return float(self.driver.machine.monotonic)

    def boot_id(self) -> str:
        return str(self.driver.machine.boot_id)
