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
]
