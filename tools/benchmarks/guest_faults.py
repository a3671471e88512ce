"""The chaos benchmark's faults of one guest, and the two ways to shut one down."""

import contextlib
import dataclasses
import time
from collections.abc import Callable

from keystoneauth1.exceptions import ClientException

from tools.benchmarks.boot_watch import BootWatch
from tools.benchmarks.restart_audit import Cause
from tools.labcloud.client import HOST, TASK, Client
from tools.labcloud.host import Host
from tools.labcloud.plan import LabError
from tools.labcloud.waiting import until

#: The uniserver:watch_timeout of every server.
WATCH_TIMEOUT = 15
#: Seconds within which a crashed or hung guest must have booted again.
PATIENCE = 180


@dataclasses.dataclass
class GuestFaults:
    """Each fault does its damage, and returns a function that waits for the outcome."""

    admin: Client
    watch: BootWatch
    causes: list[Cause] = dataclasses.field(default_factory=list)

    def targets(self, host: Host) -> list[str]:
        """Return the host's idle servers that run, those with fewest faults first."""
        with contextlib.suppress(ClientException):
            found = [
                each
                for each in sorted(self.admin.servers_on(host.name))
                if self.watch.is_printing(each) and self._is(each, "ACTIVE", host)
            ]
            return sorted(found, key=lambda s: sum(c.server == s for c in self.causes))
        return []

    def kill_guest(self, host: Host, server: str) -> Callable[[], None]:
        return self._fail(server, host.kill_guest)

    def panic_guest(self, host: Host, server: str) -> Callable[[], None]:
        return self._fail(server, host.panic_guest)

    def hang_guest(self, host: Host, server: str) -> Callable[[], None]:
        return self._fail(server, host.hang_guest)

    def power_off_guest(self, host: Host, server: str) -> Callable[[], None]:
        host.power_off_guest(server)
        return lambda: self._start_later(server)

    def stop_server(self, host: Host, server: str) -> Callable[[], None]:
        self._act(server, "os-stop")
        return lambda: self._start_later(server)

    def _fail(self, server: str, damage: Callable[[str], None]) -> Callable[[], None]:
        began = time.time()
        damage(server)
        # The Linux guest fails a moment after its agent has answered.
        self.causes.append(Cause(server, began, time.time() + 2, needs_restart=True))
        return lambda: self._await_boot(server, began)

    def _await_boot(self, server: str, since: float) -> None:
        # The audit counts a guest that does not come back.
        with contextlib.suppress(LabError):
            until(
                lambda: self.watch.boots(server)[-1].first > since, "a boot", PATIENCE
            )

    def _start_later(self, server: str) -> None:
        """Leave a server off for longer than its watch allows, and then start it."""
        boots = len(self.watch.boots(server))

        def is_restarted() -> bool:
            return len(self.watch.boots(server)) > boots

        def start() -> bool:
            began = time.time()
            with contextlib.suppress(ClientException):
                self._act(server, "os-start")
                self.causes.append(Cause(server, began, time.time()))
                return True
            return is_restarted()

        began = time.time()
        # One that stays off counts as lost, and one that boots too soon as needless.
        with contextlib.suppress(LabError):
            until(lambda: is_restarted() or self._is(server, "SHUTOFF"), "a stop")
            time.sleep(max(5, began + 2 * WATCH_TIMEOUT - time.time()))
            until(start, "a start", PATIENCE)
            self._await_boot(server, began)

    def _is(self, server: str, status: str, host: Host | None = None) -> bool:
        with contextlib.suppress(ClientException):
            found = self.admin.server(server)
            there = host is None or found[HOST] == host.name
            return there and (found["status"], found[TASK]) == (status, None)
        return False

    def _act(self, server: str, action: str) -> None:
        self.admin.call("compute", "POST", f"/servers/{server}/action", {action: None})
