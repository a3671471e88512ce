"""Options for where events go besides the log."""

from oslo_config import cfg

from nova_uniserver.conf.types import HOUR, number, whole

GROUP = "uniserver_reporting"
OPTS = [
    cfg.BoolOpt(
        "notifications",
        default=False,
        help="Send each event as a notification, through the transport_url of "
        "[oslo_messaging_notifications] or else that of [DEFAULT]. They pile up in the "
        "broker unless something consumes them.",
    ),
    cfg.StrOpt(
        "notification_topic",
        default="uniserver_notifications",
        regex=r"^[\w.-]+$",
        help="Their topic.",
    ),
    cfg.BoolOpt(
        "metrics",
        default=False,
        help="Serve Prometheus metrics over HTTP, to anybody who can reach the port.",
    ),
    cfg.IPOpt("metrics_address", default="127.0.0.1", help="Where they are served."),
    number(
        "gauge_interval",
        60,
        (0.01, HOUR),
        "Seconds between two counts of the hosts and servers that are in trouble. Only "
        "the active recovery service counts them, and only with metrics.",
    ),
    whole("compute_metrics_port", 9741, (1, 65535), "A compute host's port."),
    whole(
        "recovery_metrics_port",
        9742,
        (1, 65535),
        "The recovery service's port. A second one takes the next free one.",
    ),
    whole(
        "scheduler_metrics_port",
        9750,
        (1, 65535),
        "The first scheduler worker's port. Each other takes the next free one.",
    ),
]
