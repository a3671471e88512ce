"""Options for parking idle hosts, and for estimates of their power."""

from oslo_config import cfg

from nova_uniserver.conf import placement, preemption
from nova_uniserver.conf.types import DAY, HOUR, from_group, number, whole, words
from nova_uniserver.policy.power.energy import PowerModel
from nova_uniserver.policy.power.parking import ParkingSettings
from nova_uniserver.policy.priority import HIGHEST, LOWEST

GROUP = "uniserver_power"
OPTS = [
    cfg.BoolOpt(
        "enabled",
        default=False,
        help="Let the recovery service park idle hosts, and wake them when needed.",
    ),
    cfg.StrOpt(
        "shutdown_command",
        help="Shuts this host down cleanly, such as 'sudo systemctl poweroff'. No "
        "shell runs it. A host without it is never parked.",
    ),
    number("interval", 60, (0.01, HOUR), "Seconds between two decisions on parking."),
    number(
        "headroom",
        0.05,
        (0, 10),
        "Room that stays on for new servers, as a share of the demand. The room for "
        "the failures in [uniserver_capacity] comes on top.",
    ),
    number(
        "smoothing_time",
        900,
        (0.01, DAY),
        "Seconds over which the demand is averaged. After its start, and after a "
        "wake in a pool, the service watches for this long before it parks a host.",
    ),
    number(
        "tolerance",
        0.03,
        (0, 0.99),
        "Share by which the demand may differ from its estimate, and leave it as it "
        "is.",
    ),
    whole("min_hosts", 2, (1, 100_000), "Hosts that stay on in each pool, at least."),
    number(
        "min_on_time",
        1800,
        (0, 30 * DAY),
        "Seconds for which a host stays on after it has woken.",
    ),
    whole("max_emptying", 4, (1, 1000), "Hosts of a pool that are emptied at once."),
    whole(
        "max_cycles_per_day",
        3,
        (1, 1000),
        "How often one host may be shut down in 24 hours. It never keeps a host off.",
    ),
    number(
        "empty_timeout",
        HOUR,
        (0.01, 30 * DAY),
        "Seconds after which a host that is still not empty returns to service.",
    ),
    number(
        "off_timeout",
        600,
        (0.01, DAY),
        "Seconds that a host may take from the request to shut down until it is off.",
    ),
    number(
        "wake_timeout",
        900,
        (0.01, DAY),
        "Seconds after which a host that has not woken raises an alert, and the next "
        "is tried.",
    ),
    number(
        "retry_interval",
        HOUR,
        (0.01, 30 * DAY),
        "Seconds before a host is tried again whose emptying was called off, or that "
        "did not wake.",
    ),
    number(
        "wake_test_interval",
        7 * DAY,
        (0, 366 * DAY),
        "Seconds after which a parked host is woken, to prove that it can. With 0, "
        "never.",
    ),
    whole(
        "wake_priority",
        LOWEST,
        (LOWEST, HIGHEST + 1),
        "A shelved victim wakes a host only if it has at least this priority.",
    ),
    number(
        "peak_watts",
        300,
        (1, 100_000),
        "Watts that a host draws at full load. This and the next three options are "
        "for estimates, where no meter tells.",
    ),
    number("idle_share", 0.6, (0, 1), "Share of that which an idle host draws."),
    number("parked_watts", 10, (0, 10_000), "Watts that a parked host draws."),
    number(
        "voltage_ratio",
        0.81,
        (0.1, 1),
        "The CPU's voltage at extended margins, divided by its nominal voltage.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> ParkingSettings:
    return from_group(
        ParkingSettings,
        conf[GROUP],
        placement=placement.settings(conf),
        preemption=preemption.settings(conf),
        host_failures=conf.uniserver_capacity.host_failures,
        rack_failure=conf.uniserver_capacity.rack_failure,
    )


def model(conf: cfg.ConfigOpts) -> PowerModel:
    return from_group(PowerModel, conf[GROUP])


def shutdown_command(conf: cfg.ConfigOpts) -> tuple[str, ...]:
    """Return the command that shuts this host down. It is empty if there is none."""
    return words(conf, GROUP, "shutdown_command")
