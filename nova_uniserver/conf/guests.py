"""Options for restarting guests that crash or hang."""

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, from_group, number, whole
from nova_uniserver.policy.health.guests import GuestSettings

GROUP = "uniserver_guests"
OPTS = [
    cfg.BoolOpt(
        "restart_crashed",
        default=True,
        help="Restart a server whose QEMU dies or whose kernel panics, and give new "
        "guests a panic device.",
    ),
    cfg.BoolOpt(
        "reset_hung",
        default=True,
        help="Reset a hung guest whose owner has set uniserver:watch in the server's "
        "metadata.",
    ),
    whole(
        "max_restarts",
        3,
        (1, 1000),
        "Restarts of one server within an hour. The next failure raises an alert.",
    ),
    number(
        "boot_time",
        120,
        (0, DAY),
        "Seconds after its boot in which a watched guest may be silent. An answer of "
        "its agent ends them.",
    ),
    number(
        "watch_interval",
        5,
        (0.01, 60),
        "Seconds between two probes of a watched guest.",
    ),
    whole(
        "many_hung",
        3,
        (2, 10000),
        "No guest is reset while this many, and more than half of the host's watched "
        "guests, look hung. For a guest, those of another project count as one.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> GuestSettings:
    return from_group(GuestSettings, conf[GROUP])
