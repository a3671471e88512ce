"""Brings the lab up and down."""

import contextlib
import functools
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping

from tools.labcloud import firmware, node, population, release
from tools.labcloud.ceph_profile import ceph, ssh
from tools.labcloud.control import RECOVERY, Control, in_parallel
from tools.labcloud.host import Host
from tools.labcloud.linux_guest import image
from tools.labcloud.node import Node
from tools.labcloud.plan import CONTROL, HOME, STORAGE_NETWORK, LabError, Options, Plan

_LAB_HOME = "this folder belongs to tools/lab, which empties it"
_CONTROLLER_GROUPS = ("uniserver_auth", "uniserver_drain")


def current() -> Plan:
    if CONTROL not in node.running():
        raise LabError("the lab is down; start it with: tools/lab up")
    if not (HOME / "plan.json").exists() or not (plan := Plan.load()).ready:
        raise LabError("the lab has not finished starting; to end it: tools/lab down")
    return plan


def up(
    plan: Plan,
    options: Options | None = None,
    by_host: Mapping[str, Options] | None = None,
) -> None:
    """Start a lab. A failed start leaves only logs.

    The options go to every service of Nova's that reads their group.
    """
    if node.running():
        raise LabError("the lab is up already; to end it: tools/lab down")
    _clear_home()
    try:
        _start(plan, options or {}, by_host or {})
    except BaseException:
        down()
        raise


@contextlib.contextmanager
def running(
    plan: Plan,
    options: Options | None = None,
    by_host: Mapping[str, Options] | None = None,
) -> Iterator[Plan]:
    up(plan, options, by_host)
    try:
        yield plan
    finally:
        down()


def down() -> None:
    """Power the lab off: hosts first, because their disks are on the control node."""
    _power_off()
    firmware.stop()
    # It may just have booted a host.
    _power_off()


def _power_off() -> None:
    for name in sorted(node.running(), key=lambda name: name == CONTROL):
        Node(name).power_off()


def _clear_home() -> None:
    mark = HOME / "README"
    if HOME.exists() and any(HOME.iterdir()):
        if not mark.is_file() or mark.read_text() != _LAB_HOME:
            raise LabError(f"{HOME} holds files that are not the lab's")
        shutil.rmtree(HOME)
    HOME.mkdir(parents=True, exist_ok=True)
    HOME.chmod(0o700)
    mark.write_text(_LAB_HOME)


def progress() -> Callable[[str], None]:
    start = time.monotonic()
    return lambda text: print(
        f"lab: {time.monotonic() - start:4.0f} s  {text}", file=sys.stderr
    )


def _start(plan: Plan, options: Options, by_host: Mapping[str, Options]) -> None:
    say = progress()
    names = "".join(
        f"{plan.address(name)} {name}\n"
        f"{plan.address(name, STORAGE_NETWORK)} {name}-storage\n"
        for name in (CONTROL, *plan.hosts)
    )
    (HOME / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    control, hosts = Control(plan), [Host(plan, name) for name in plan.hosts]

    def start(*services: str) -> list[Callable[[], None]]:
        return [functools.partial(control.start, each) for each in services]

    def keystone() -> None:
        control.prepare_keystone()
        control.start("keystone")
        population.add_identities(plan)

    def machines() -> None:
        if plan.ceph:
            ceph.link_modules()
            ceph.Cluster().create()
            ssh.create_key(control)
        elif not plan.fake:
            control.start_storage()
        for host in hosts:
            host.boot()

    say(f"starting MariaDB; logs are in {HOME}")
    plan.save()
    if plan.release:
        release.install_everywhere(plan)
    control.boot(options)
    control.start_database()
    say("filling the databases; starting RabbitMQ, Keystone and the machines")
    in_parallel(
        keystone,
        control.prepare_nova,
        control.prepare_others,
        machines,
        *((control.prepare_cinder, image.build) if plan.ceph else ()),
        control.start_fencing,
        *start("rabbitmq"),
    )
    say("starting the APIs and the services behind them")
    in_parallel(*start(*(api for api in plan.ports if api != "keystone")))
    more = ("neutron-rpc-server", "cinder-scheduler", "cinder-volume")
    in_parallel(
        *start("conductor", "cell-conductor", "scheduler", *RECOVERY),
        *start(*more if plan.ceph else ()),
    )
    say(f"starting the compute service on {len(hosts)} hosts")
    shared = {k: v for k, v in options.items() if k not in _CONTROLLER_GROUPS}
    login = release.create_host_login(plan) if plan.release else {}
    for host in hosts:
        host.configure(shared, login, by_host.get(host.name, {}))
    in_parallel(
        lambda: population.add_resources(plan),
        *(host.start_service for host in hosts),
    )
    control.discover_hosts()
    firmware.start()
    plan.ready = True
    plan.save()
    say("the lab is up")
