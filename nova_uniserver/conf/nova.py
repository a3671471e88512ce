"""The few options of Nova's own that the commands read, without importing Nova."""

import importlib.util
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg


def files(given: Sequence[str], program: str = "nova") -> Sequence[str]:
    """Return the files and directories that a service given these would read."""
    folders = [each for each in given if Path(each).is_dir()]
    found = [
        *([] if len(folders) < len(given) else cfg.find_config_files("nova", program)),
        *([] if folders else cfg.find_config_dirs("nova", program)),
    ]
    paths = (
        each
        for path in map(Path, found)
        for each in (sorted(path.glob("*.conf")) if path.is_dir() else [path])
    )
    return [*(str(each) for each in paths if os.access(each, os.R_OK)), *given]


def register(conf: cfg.ConfigOpts) -> cfg.ConfigOpts:
    """Register Nova's options for a command. In a service, Nova has done so."""
    nova = importlib.util.find_spec("nova")
    base = (
        str(Path(nova.origin).parents[1]) if nova and nova.origin else "/var/lib/nova"
    )
    groups: dict[str | None, list[cfg.Opt]] = {
        None: [
            cfg.StrOpt("host", default=socket.gethostname()),
            cfg.StrOpt("pybasedir", default=base),
            cfg.StrOpt("state_path", default="$pybasedir"),
            cfg.StrOpt("instances_path", default="$state_path/instances"),
            cfg.StrOpt("compute_driver"),
            cfg.IntOpt("report_interval", default=10),
            cfg.IntOpt("service_down_time", default=60),
            cfg.IntOpt("long_rpc_timeout", default=1800),
            cfg.IntOpt("shutdown_timeout", default=60),
        ],
        "api_database": [cfg.StrOpt("connection", secret=True)],
        "filter_scheduler": [
            cfg.MultiStrOpt("available_filters", default=[]),
            cfg.ListOpt("enabled_filters", default=[]),
        ],
        "service_user": [cfg.BoolOpt("send_service_user_token", default=False)],
        "libvirt": [
            cfg.StrOpt("images_type", default="default"),
            cfg.StrOpt("images_rbd_pool", default="rbd"),
            cfg.StrOpt("images_rbd_ceph_conf", default=""),
            cfg.StrOpt("rbd_user"),
            cfg.StrOpt("rbd_secret_uuid"),
            cfg.StrOpt("connection_uri", default=""),
        ],
    }
    for group, opts in groups.items():
        conf.register_opts(opts, group)
    return conf
