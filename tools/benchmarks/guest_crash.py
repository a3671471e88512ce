"""How soon a guest whose QEMU is killed runs again, beside a hard reboot by hand."""

import contextlib
import statistics
import time

from tools.benchmarks import figures
from tools.labcloud import guest, lab, population
from tools.labcloud.client import Client
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.plan import LabError
from tools.labcloud.waiting import until

#: Each time is a few seconds, so its median needs more samples than a host's.
PAIRS = 5


def measure(ours: Host, stock: Host) -> dict[str, float]:
    """Take turns on two libvirt hosts. The second is given Nova's own service."""
    admin, say = Client(ours.plan), lab.progress()
    stock.stop(SERVICE, cleanly=False)
    stock.start_service(stock=True)
    restarts, reboots = [], []
    for _ in range(PAIRS):
        restarts.append(_crash(admin, ours, by_hand=False))
        reboots.append(_crash(admin, stock, by_hand=True))
        say(f"restart_s {restarts[-1]:.2f}, by_hand_s {reboots[-1]:.2f}")
    return {
        "restart_s": round(statistics.median(restarts), 2),
        "by_hand_s": round(statistics.median(reboots), 2),
        "ratio": round(figures.ratio(restarts, reboots), 2),
    }


def _crash(admin: Client, host: Host, *, by_hand: bool) -> float:
    """Return the seconds from the kill of a new server's QEMU to its guest's output."""
    server = admin.boot("priority-3", population.image_ids(admin)[0], host=host.name)
    _require_active(admin, server)

    def boots() -> int:
        time.sleep(0.02)
        with contextlib.suppress(FileNotFoundError):
            log = host.home / "disks" / server / "console.log"
            lines = guest.lines(log.read_text("latin-1"))
            return max((each.boots for each in lines), default=0)
        return 0

    before = until(boots, "the guest to count", pause=0)
    host.kill_guest(server)
    killed = time.monotonic()
    if by_hand:
        reboot = {"reboot": {"type": "HARD"}}
        admin.call("compute", "POST", f"/servers/{server}/action", reboot)
    until(lambda: boots() > before, f"{server} to run again", timeout=120, pause=0)
    seconds = time.monotonic() - killed
    _require_active(admin, server)
    admin.call("compute", "DELETE", f"/servers/{server}")
    until(lambda: not admin.servers_on(host.name), "the server to go")
    return seconds


def _require_active(admin: Client, server: str) -> None:
    if (status := admin.await_idle(server)["status"]) != "ACTIVE":
        raise LabError(f"server {server} is {status}")
