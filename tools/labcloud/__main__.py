"""A real cloud on this machine, in namespaces of its own."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from tools.labcloud import exits, lab, node, tempest_run
from tools.labcloud.client import HOST, Client
from tools.labcloud.control import Control
from tools.labcloud.dashboard import server, troubles
from tools.labcloud.host import SERVICE, Host
from tools.labcloud.plan import CONTROL, MAX_HOSTS, PROFILES, ROOT, LabError, Plan

LIBVIRT_HOSTS, HORIZON_HOSTS = 3, 6
_PER_HOST = {
    "kill": "cut a host's power; its BMC reads off",
    "kill-with-bmc": "cut the power of a host and of its BMC",
    "hang": "stop a host's kernel; its BMC reads on",
    "resume": "end a hang",
    "reboot": "reboot a host cleanly",
    "reset": "reboot a host uncleanly",
    "start": "boot a host, with a new boot id",
    "stop": "shut a host down cleanly",
    "cut": "break all of a host's networks",
    "cut-management": "break only its management network",
    "cut-storage": "break only its path to Ceph or to the shared file system",
    "heal": "restore a host's networks",
    "freeze": "stop all of a host's processes",
    "thaw": "let them go on",
    "inject": "give a host enough errors to make it Unreliable",
    "repair": "make a host forget its errors",
}
_PER_GUEST = {
    "kill-guest": "kill a server's QEMU",
    "panic-guest": "make a guest's kernel panic",
    "hang-guest": "make a guest hang until it is reset",
    "power-off-guest": "make a guest power itself off",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="tools/lab", description=__doc__)
    add = top.add_subparsers(dest="command", required=True).add_parser
    start = add("up", help="start three libvirt hosts on shared storage")
    kinds = start.add_mutually_exclusive_group()
    kinds.add_argument(
        "--fake", type=int, metavar="N", help="start N fake hosts instead"
    )
    kinds.add_argument(
        "--profile",
        choices=PROFILES,
        help="ceph adds Ceph, Cinder, ports and Linux guests (default: gluster)",
    )
    start.add_argument(
        "--horizon",
        action="store_true",
        help="also serve Horizon with the panel, and put some hosts in trouble; by "
        f"itself it starts {HORIZON_HOSTS} fake hosts",
    )
    add("env", help="print the variables for the openstack client")
    for name, text in _PER_HOST.items():
        add(name, help=text).add_argument("host")
    for name, text in _PER_GUEST.items():
        add(name, help=text).add_argument("server", help="its id")
    on = add("on", help="run a command on a host, or on the node named control")
    on.add_argument("node")
    on.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    again = add("restart", help="restart our services on a host, or on control")
    again.add_argument("node")
    again.add_argument("--stock", action="store_true", help="start Nova's instead")
    add("test", help="run the tempest plug-in and the lab's tests").add_argument(
        "--profile",
        choices=PROFILES,
        help="(default: that of a running lab, or gluster)",
    )
    add("test-profiles", help="run test, then the core tests of the Ceph profile")
    add("test-upgrade", help="upgrade a cloud from the released commit")
    add("test-devstack", help="run the devstack plug-in's phases on a stock lab")
    add("tempest", help="run tempest with the arguments that follow").add_argument(
        "--load-list", type=Path
    )
    add("down", help="end the lab, and keep its logs")
    return top


def up(fake: int | None, profile: str | None) -> None:
    if fake is not None and not 1 <= fake <= MAX_HOSTS:
        raise LabError(f"--fake: {fake} is not between 1 and {MAX_HOSTS}")
    hosts = fake or LIBVIRT_HOSTS
    lab.up(Plan.new(hosts, fake=fake is not None, ceph=profile == "ceph"))


def up_with_horizon(fake: int | None, profile: str | None) -> None:
    if fake is not None and fake < troubles.FEWEST_HOSTS:
        raise LabError(f"--horizon needs at least {troubles.FEWEST_HOSTS} hosts")
    up(None if profile else fake or HORIZON_HOSTS, profile)
    plan = lab.current()
    try:
        print("lab: starting Horizon, and putting hosts in trouble", file=sys.stderr)
        address = server.start(plan)
        troubles.cause(plan)
    except BaseException:
        lab.down()
        raise
    print(f"Address:  {address}{server.PANEL}")
    print(f"User:     admin\nPassword: {plan.password}")


def run_pytest(tests: Path, arguments: list[str]) -> int:
    pytest = [sys.executable, "-m", "pytest", "-v", "--timeout=1200", "--durations=10"]
    where = [f"--override-ini=testpaths={tests}", "-c", str(ROOT / "pyproject.toml")]
    return subprocess.call([*pytest, *where, *arguments], cwd=ROOT)


def test(profile: str | None, arguments: list[str]) -> int:
    """Run the tests. Start a lab if none is up, and end that one afterwards."""
    ours = not node.running()
    if ours:
        up(None, profile)
    try:
        plan = lab.current()
        if plan.fake:
            raise LabError("the tests need libvirt hosts; first run: tools/lab down")
        if profile and plan.ceph != (profile == "ceph"):
            raise LabError("the lab has another profile; first run: tools/lab down")
        tests = ROOT / "tests" / ("lab_ceph" if plan.ceph else "lab")
        plugin = ["--serial", "--regex", "^nova_uniserver"]
        failed = 0 if arguments or plan.ceph else tempest_run.run(plan, plugin)
        return run_pytest(tests, arguments) or failed
    finally:
        if ours:
            lab.down()


def restart(name: str, *, stock: bool) -> None:
    if name == CONTROL:
        Control(lab.current()).restart_ours(stock=stock)
    else:
        host = Host(lab.current(), name)
        host.stop(SERVICE)
        host.start_service(stock=stock)


def on_host(command: str, host: Host) -> None:
    if command == "start":
        host.boot()
        host.start_service()
    elif command == "stop":
        host.shut_down()
    elif command in ("reboot", "reset"):
        if not host.reboot(cleanly=command == "reboot"):
            raise LabError(f"{host.name} was fenced during its reboot")
    else:
        getattr(host, command.replace("-", "_"))()


def on_guest(command: str, server: str) -> None:
    plan = lab.current()
    found = Client(plan).server(server)
    getattr(Host(plan, found[HOST]), command.replace("-", "_"))(found["id"])


def main() -> int:
    given, more = parser().parse_known_args()
    if more and not given.command.startswith(("test", "tempest")):
        parser().error(f"unrecognized arguments: {shlex.join(more)}")
    match given.command:
        case "up":
            (up_with_horizon if given.horizon else up)(given.fake, given.profile)
        case "down":
            lab.down()
        case "env":
            for name, value in lab.current().environment().items():
                print(f"export {name}={shlex.quote(value)}")
        case "on":
            if not given.words:
                raise LabError("on: name a command")
            return node.Node(given.node).attach(given.words)
        case "restart":
            restart(given.node, stock=given.stock)
        case "test":
            return test(given.profile, more)
        case "test-profiles":
            return max(test("gluster", more), test("ceph", ["-m", "core", *more]))
        case "test-upgrade" | "test-devstack":
            return run_pytest(ROOT / "tests" / given.command.split("-")[1], more)
        case "tempest":
            if given.load_list:
                more.append(f"--load-list={given.load_list.resolve()}")
            return tempest_run.run(lab.current(), more)
        case command if command in _PER_GUEST:
            on_guest(command, given.server)
        case command:
            on_host(command, Host(lab.current(), given.host))
    return 0


if __name__ == "__main__":
    exits.run(main, "lab")
