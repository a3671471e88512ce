"""Options for finding and fencing dead hosts."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, Whole, from_group, number, whole, words
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery import heartbeats
from nova_uniserver.policy.recovery.guards import GuardSettings

# Nova's, for a service that runs without Nova.
_REPORT_INTERVAL = cfg.IntOpt("report_interval", default=10)

DEFAULT_PROBE = "virsh --readonly --connect qemu+tcp://{host}/system list --uuid"
#: A host picks its own name, which must not become an option or part of a URL.
PLAIN_NAME = re.compile(r"\w[\w.-]*")

GROUP = "uniserver_fencing"
OPTS = [
    cfg.StrOpt(
        "devices_file",
        help="The file with each host's fence devices. Without it no host is fenced, "
        "and a dead one is recovered only when an operator confirms that it is off.",
    ),
    number(
        "watch_interval", 2, (0.01, 600), "Seconds between two polls of the heartbeats."
    ),
    cfg.MultiStrOpt(
        "heartbeat_database",
        default=[],
        secret=True,
        help="The URL of a cell's database, from which heartbeats are read instead of "
        "the compute API. For thousands of hosts. Repeat it for every cell, cell0 too. "
        "It needs SQLAlchemy, and the right to read the table services.",
    ),
    number(
        "silence",
        30,
        (1, DAY),
        "Seconds without a heartbeat after which a host is suspected. At least twice "
        "the sum of report_interval and watch_interval. A host that is certainly dead "
        "is fenced sooner.",
    ),
    number(
        "settle_time",
        120,
        (0, DAY),
        "Seconds without a fence after this service starts, after an outage of the "
        "control plane, and after each host that returns from that outage.",
    ),
    number(
        "shutdown_grace",
        900,
        (0, DAY),
        "Seconds without a heartbeat before a host that has announced a clean shutdown "
        "is fenced. If its power reads off earlier, it is recovered at once.",
    ),
    whole(
        "max_silent",
        3,
        (0, 100_000),
        "Hosts that may be silent at once before none is fenced. A rack counts as one.",
    ),
    number(
        "max_silent_share",
        0.5,
        (0, 1),
        "The same as a share: that count, over itself plus the hosts with a heartbeat.",
    ),
    whole(
        "max_fences_per_hour",
        5,
        (0, 100_000),
        "Hosts that may be fenced within an hour. A rack counts as one.",
    ),
    cfg.StrOpt(
        "probe_command",
        default=DEFAULT_PROBE,
        help="Asks the hypervisor of {host} for the UUIDs of its running guests, and "
        "succeeds only if it gets them. A host that answers is not fenced. No shell "
        "runs it. It may fail where one of probe_ports answers. Empty, hosts are not "
        "probed at all.",
    ),
    cfg.ListOpt(
        "probe_ports",
        item_type=Whole(min=1, max=65535),
        default=[16509, 16514, 22],
        help="The TCP ports of libvirt and SSH, which are probed without a login. A "
        "host that answers on one, or refuses the connection, is not fenced without an "
        "order.",
    ),
    cfg.StrOpt(
        "second_address",
        help="The name of each host on another network, such as "
        "{short}.storage.example.org. {host} stands for the host's name, and {short} "
        "for that name up to its first dot. probe_ports are probed there too, and a "
        "host that responds is not fenced without an order.",
    ),
    cfg.IPOpt(
        "kdump_listen",
        help="The address at which the active service listens for crash kernels, if "
        "devices_file has a fence_kdump device. By default it listens at all of them.",
    ),
    number(
        "probe_timeout", 5, (0.1, 600), "Seconds that a hypervisor has for its answer."
    ),
    number(
        "agent_timeout",
        90,
        (0.1, 3600),
        "Seconds after which one call of a fence agent is killed, and has failed.",
    ),
    number(
        "retry_interval",
        15,
        (0.01, DAY),
        "Seconds before a fence, a second opinion or a reading of the power that came "
        "to nothing is tried again.",
    ),
    cfg.StrOpt(
        "rack_key",
        default="rack",
        help="A host aggregate whose metadata has this key is a rack.",
    ),
    number(
        "quarantine_time",
        DAY,
        (0, 30 * DAY),
        "Seconds for which high priority avoids a fenced host's rack. 0 for never.",
    ),
]


@dataclasses.dataclass(frozen=True)
class FencingSettings:
    guards: GuardSettings
    devices_file: Path | None
    watch_interval: float
    report_interval: float
    databases: Sequence[str]
    probe_command: Sequence[str]
    probe_ports: Sequence[int]
    second_address: str | None
    kdump_listen: str | None
    probe_timeout: float
    shutdown_grace: float
    agent_timeout: float
    retry_interval: float
    rack_key: str
    quarantine_time: float


def settings(conf: cfg.ConfigOpts) -> FencingSettings:
    group = conf[GROUP]
    _check_silence(conf)
    _check_second_address(group)
    return from_group(
        FencingSettings,
        group,
        guards=from_group(GuardSettings, group),
        devices_file=Path(group.devices_file) if group.devices_file else None,
        report_interval=conf.report_interval,
        databases=[url for url in group.heartbeat_database if url],
        probe_command=_probe_command(conf),
    )


def _check_silence(conf: cfg.ConfigOpts) -> None:
    if _REPORT_INTERVAL.name not in conf:
        conf.register_opt(_REPORT_INTERVAL)
    group, beat = conf[GROUP], conf.report_interval
    if not beat or beat < 0:
        raise BadInput("[DEFAULT] report_interval: hosts would send no heartbeat")
    least = heartbeats.shortest_silence(beat, group.watch_interval)
    if group.silence < least:
        raise BadInput(
            f"[{GROUP}] silence: must be at least {least:g}, with a report_interval of "
            f"{beat} and a watch_interval of {group.watch_interval:g}"
        )


def _check_second_address(group: Any) -> None:
    if not (pattern := group.second_address):
        return
    place = f"[{GROUP}] second_address"
    name = pattern.replace("{host}", "a").replace("{short}", "a")
    if name == pattern or not PLAIN_NAME.fullmatch(name):
        raise BadInput(f"{place}: must be one name with {{host}} or {{short}} in it")
    if not (group.probe_ports and group.probe_command):
        raise BadInput(f"{place}: needs probe_ports and probe_command")


def _probe_command(conf: cfg.ConfigOpts) -> list[str]:
    command = words(conf, GROUP, "probe_command")
    if command and not any("{host}" in word for word in command):
        raise BadInput(f"[{GROUP}] probe_command: does not name {{host}}")
    return list(command)
