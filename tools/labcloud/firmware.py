"""Shuts a host down when it asks for that, and boots it when its BMC does.

It runs outside the nodes, because no node can start another. Requests are files.
"""

import contextlib
import fcntl
import subprocess
import time
import traceback
from concurrent import futures

from tools.labcloud import node
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.plan import CONTROL, HOME, LabError, Plan

# The process runs while this file exists, and holds its lock until it has ended.
_LOCK = HOME / "firmware.lock"
_PAUSE, _STARTS = 0.25, 8


def start() -> None:
    with _LOCK.open("w") as lock, (HOME / "firmware.log").open("a") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(
            ["setsid", "-f", "python", "-P", "-m", "tools.labcloud.firmware"],
            env={**node.ENVIRONMENT, "UNISERVER_LAB_DIR": str(HOME)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            check=True,
        )


def stop() -> None:
    """End the process, and wait for a boot that it has begun."""
    with contextlib.suppress(FileNotFoundError), _LOCK.open() as lock:
        _LOCK.unlink()
        fcntl.flock(lock, fcntl.LOCK_EX)


def _shut_down(host: Host) -> None:
    host.shutdown_request.replace(host.parked_mark)
    host.bmc.note_shutdown()
    try:
        host.shut_down()
    finally:
        host.kill()


def _boot(host: Host) -> None:
    cuts = host.bmc.cuts()
    try:
        if not host.on:
            host.boot()
    finally:
        host.bmc.starting.unlink(missing_ok=True)
        # A cut misses a host whose first process does not run yet.
        if host.bmc.cuts() != cuts:
            host.kill()
    # systemd too starts a service again that has failed.
    for _ in range(_STARTS):
        if host.on and not host.service_pid(SERVICE):
            with contextlib.suppress(LabError):
                host.start_service()


def _serve(host: Host) -> None:
    try:
        with host.switching():
            if host.shutdown_request.exists():
                _shut_down(host)
            elif host.bmc.starting.exists():
                _boot(host)
    except Exception:
        traceback.print_exc()


def main() -> None:
    plan = Plan.load()
    hosts = [Host(plan, name) for name in plan.hosts]
    jobs: dict[str, futures.Future[None]] = {}
    with futures.ThreadPoolExecutor(len(hosts)) as pool:
        while _LOCK.exists() and node.has_power(CONTROL):
            jobs = {name: job for name, job in jobs.items() if not job.done()}
            for host in hosts:
                asked = host.shutdown_request.exists() or host.bmc.starting.exists()
                if asked and host.name not in jobs:
                    jobs[host.name] = pool.submit(_serve, host)
            time.sleep(_PAUSE)


if __name__ == "__main__":
    main()
