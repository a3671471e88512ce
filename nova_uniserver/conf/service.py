"""Options that every service has."""

from oslo_config import cfg

GROUP = "uniserver"
OPTS = [
    cfg.BoolOpt(
        "dry_run",
        default=False,
        help="Report what this service would do, and do nothing. The state of a host "
        "in a dry run is published, but does not affect placement.",
    ),
    cfg.StrOpt(
        "disk_store",
        regex=r"^[\w.:-]{1,128}$",
        help="Where this host keeps its servers' disks: local, or a name that all "
        "hosts with the same shared storage have. Unset, RBD and network file "
        "systems are recognised. Evacuation keeps a disk only within one store.",
    ),
]
