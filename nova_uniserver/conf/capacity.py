"""Options for which losses the cloud is to have room."""

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, number, whole

MOST_HOSTS = 100

GROUP = "uniserver_capacity"
OPTS = [
    whole(
        "host_failures",
        1,
        (0, MOST_HOSTS),
        "The high-priority servers are to survive the loss of any this many hosts at "
        "once. With 0, no loss of a host must be covered. No room is reserved: "
        "nova-uniserver capacity and the metrics tell whether it is there.",
    ),
    cfg.BoolOpt(
        "rack_failure",
        default=False,
        help="They are also to survive the loss of any one rack. Racks are the "
        "aggregates that have [uniserver_fencing] rack_key.",
    ),
    number(
        "interval",
        300,
        (0.01, DAY),
        "Seconds between two checks for the metrics. Each lists all servers, and "
        "makes two calls to placement for each host.",
    ),
]
