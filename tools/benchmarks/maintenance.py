"""A reboot is rolled through a loaded cloud, and a checker counts the harm."""

import collections
import json
import os
import shlex
import subprocess
import sys
import time
from typing import Any

from tools.benchmarks import recovery
from tools.benchmarks.boot_watch import BootWatch
from tools.benchmarks.chaos_guests import CountingGuests
from tools.benchmarks.faults import mend
from tools.benchmarks.qemu_watch import QemuWatch
from tools.labcloud import lab
from tools.labcloud.client import HOST, TASK, Client
from tools.labcloud.control import Control
from tools.labcloud.host import Host
from tools.labcloud.plan import BIN, HOME, ROOT, LabError, Options, Plan
from tools.labcloud.waiting import until

HOSTS, AGGREGATE = 3, "patched"
# Seconds from the program's exit until its host goes down, and then in the firmware.
_DELAY, _FIRMWARE = 6, 12
# Seconds for each stage of a host, and for the guests to show that they run.
_TIMEOUT, _PATIENCE = 240, 60
#: A reboot outlasts these limits, so that only the maintenance prevents a fence.
_OPTIONS: Options = {
    "DEFAULT": {"report_interval": 2},
    "uniserver_fencing": {
        "watch_interval": 1,
        "silence": 10,
        "shutdown_grace": 0,
        "settle_time": 8,
        "probe_timeout": 3,
    },
}
#: The roll's program creates a file here for each reboot that it wants.
_ORDERS = HOME / "reboots"


def run(sabotage: bool) -> dict[str, Any]:
    """A reboot is rolled through real guests' hosts, and a checker counts the harm."""
    began, plan = time.monotonic(), Plan.new(HOSTS)
    with lab.running(plan, _OPTIONS):
        guests = CountingGuests(plan)
        with BootWatch(guests.ids, guests.output) as boots:
            result = _Trial(plan, guests, boots).run(sabotage)
    return {**result, "minutes": round((time.monotonic() - began) / 60, 1)}


class _Trial:
    def __init__(self, plan: Plan, guests: CountingGuests, boots: BootWatch) -> None:
        self._plan, self._guests, self._boots = plan, guests, boots
        self._admin, self._control = Client(plan), Control(plan)
        self._hosts = {name: Host(plan, name) for name in plan.hosts}
        self._say = lab.progress()
        self._reboots = collections.Counter[str]()
        self._recovery_kills = 0

    def run(self, sabotage: bool) -> dict[str, Any]:
        servers, boots = self._guests.ids, self._boots
        until(lambda: all(map(boots.is_printing, servers)), "the guests to boot")
        recovery.await_trust(self._admin, self._plan.hosts)
        self._create_aggregate()
        began = time.monotonic()
        with QemuWatch(servers) as watch:
            status, rows = self._roll(sabotage)
            seconds = round(time.monotonic() - began, 1)
            lost = self._lost_servers()
        if status and not sabotage:
            self._say(f"the roll has exited with status {status}")
        done = {row["host"] for row in rows if row["result"] == "done"}
        moves = self._admin.call("compute", "GET", "/os-migrations")["migrations"]
        return {
            "hosts": len(self._hosts),
            "hosts_done": sum(map(self._is_done, done)),
            "hosts_fenced": sum(bool(h.bmc.cuts()) for h in self._hosts.values()),
            "servers": len(servers),
            "servers_restarted": sum(len(boots.boots(each)) > 1 for each in servers),
            "lost_servers": len(lost),
            "double_runs": len(watch.twice),
            "migrations": sum(each["status"] == "completed" for each in moves),
            "recovery_kills": self._recovery_kills,
            "exit_status": status,
            "roll_s": seconds,
        }

    def _create_aggregate(self) -> None:
        made = self._admin.create(
            "compute", "/os-aggregates", "aggregate", name=AGGREGATE
        )
        for name in self._hosts:
            path = f"/os-aggregates/{made['id']}/action"
            self._admin.call("compute", "POST", path, {"add_host": {"host": name}})

    def _roll(self, sabotage: bool) -> tuple[int, list[dict[str, Any]]]:
        """Run the command, and play the hosts' part until it exits."""
        _ORDERS.mkdir()
        program = 'mktemp "$0/$1.XXXXXX" >/dev/null'
        if sabotage:
            program = f"set -- {self._plan.hosts[-1]}; {program}; exit 1"
        command = [
            *(sys.executable, "-P", str(BIN / "nova-uniserver"), "maintenance", "roll"),
            *("--aggregate", AGGREGATE, "--timeout", f"{_TIMEOUT}s", "-f", "json"),
            *("--exec", shlex.join(["sh", "-c", program, str(_ORDERS)])),
        ]
        environment = self._plan.environment() | {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "XDG_STATE_HOME": str(HOME),
        }
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as roll:
            try:
                while roll.poll() is None or any(_ORDERS.iterdir()):
                    if not sabotage:
                        self._kill_recovery_halfway()
                    self._reboot_as_ordered()
                    time.sleep(0.5)
            finally:
                roll.kill()
            rows = json.loads(roll.communicate()[0] or "[]")
        if not (roll.returncode or self._recovery_kills):
            raise LabError("the roll ended before the recovery service was killed")
        return roll.returncode, rows

    def _reboot_as_ordered(self) -> None:
        """Reboot hosts some seconds after the program has ended, like `shutdown`."""
        for order in _ORDERS.iterdir():
            if time.time() > order.stat().st_mtime + _DELAY:
                order.unlink()
                host = self._hosts[order.stem]
                self._say(f"rebooting {host.name}")
                self._reboots[host.name] += 1
                if not host.reboot(cleanly=True, seconds=_FIRMWARE):
                    mend(host)

    def _kill_recovery_halfway(self) -> None:
        """Kill the active service while a server leaves the middle host."""
        if self._recovery_kills or self._reboots.total() != HOSTS // 2:
            return
        path = f"/os-migrations?source_compute={self._plan.hosts[HOSTS // 2]}"
        moves = self._admin.call("compute", "GET", path)["migrations"]
        if moves and (active := self._control.active_recovery()):
            self._say(f"killing {active}")
            self._control.stop(active, cleanly=False)
            self._recovery_kills += 1

    def _lost_servers(self) -> set[object]:
        """Return those that in the end are not ACTIVE, or whose guest is silent."""

        def is_lost(server: str) -> bool:
            view = self._admin.server(server)
            return not (
                (view["status"], view[TASK]) == ("ACTIVE", None)
                and self._hosts[view[HOST]].on
                and self._boots.is_printing(server)
            )

        deadline = time.monotonic() + _PATIENCE
        while (lost := list(filter(is_lost, self._guests.ids))) and (
            time.monotonic() < deadline
        ):
            time.sleep(1)
        return {*lost, *self._guests.lasting_harm()["lost_servers"]}

    def _is_done(self, name: str) -> bool:
        """Return whether the host has rebooted once, and is in service again."""
        found = self._admin.call("compute", "GET", "/os-aggregates")["aggregates"]
        marked = any(f"uniserver:maintenance:{name}" in a["metadata"] for a in found)
        service = self._admin.service(name)
        working = (service["state"], service["status"]) == ("up", "enabled")
        return self._reboots[name] == 1 and working and not marked
