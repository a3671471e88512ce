"""The assumptions of nova-uniserver simulate. No service reads them."""

import dataclasses

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, HOUR, from_group, number, whole
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health.margins import EXTENDED_MTTF

GROUP = "uniserver_simulation"
OPTS = [
    number("extended_share", 0.5, (0, 1), "Share of hosts at extended margins."),
    number(
        "migration_time", 5, (0, HOUR), "Seconds that a live migration takes per GB."
    ),
    number(
        "switch_interval",
        1800,
        (0, 366 * DAY),
        "Seconds between two switches of a host to nominal margins, in nosm+nomig.",
    ),
    number(
        "nominal_voltage", 1147, (1, 10_000), "Millivolts of a CPU at nominal margins."
    ),
    number("extended_voltage", 929, (1, 10_000), "Millivolts at extended margins."),
    number(
        "weibull_shape", 1.5, (0.01, 100), "In report, shape of the injector's values."
    ),
    number("weibull_scale", 0.4, (0.001, 1000), "In report, their scale."),
    number(
        "duration",
        30 * DAY,
        (HOUR, 366 * DAY),
        "Seconds that are simulated. This and all that follow are for fleet.",
    ),
    number("load", 0.7, (0.01, 2), "Share of all cores that servers ask for."),
    number(
        "lifetime", 7 * DAY, (HOUR, 1e9), "Seconds that a server lives, on average."
    ),
    whole("rack_size", 20, (1, 200), "Hosts in a rack."),
    number(
        "extended_mttf",
        EXTENDED_MTTF,
        (HOUR, 1e15),
        "Mean seconds from a repair to the next failure at extended margins, in a "
        "rack without other failures.",
    ),
    number(
        "nominal_mttf",
        100 * EXTENDED_MTTF,
        (HOUR, 1e15),
        "The same at nominal margins.",
    ),
    number(
        "failure_shape", 0.6, (0.3, 10), "Weibull shape of the gaps between failures."
    ),
    number(
        "rack_hazard", 3, (1, 100), "Factor on the hazard in a rack after a failure."
    ),
    number("rack_hazard_time", DAY, (0, 30 * DAY), "Seconds for which it holds."),
    number(
        "announced_share", 0.5, (0, 1), "Share of the failures that errors announce."
    ),
    number(
        "min_warning",
        600,
        (1, 7 * DAY),
        "Least seconds from the start of an announcement to its failure.",
    ),
    number("max_warning", DAY, (1, 7 * DAY), "The most. They are drawn log-uniformly."),
    number("first_error_rate", 1, (0.001, 10_000), "Errors per hour at that start."),
    number(
        "last_error_rate",
        600,
        (0.001, 10_000),
        "Errors per hour at the failure. The rate rises exponentially.",
    ),
    number(
        "bursts",
        1,
        (0, 100),
        "Harmless bursts of errors for each announced failure, on any host.",
    ),
    whole(
        "burst_errors",
        50,
        (1, 10_000),
        "Most errors in one, drawn log-uniformly from 1.",
    ),
    number("burst_time", HOUR, (0, DAY), "Seconds over which they are spread."),
    number(
        "detection_time", 60, (0, DAY), "Seconds from a failure to the confirmed fence."
    ),
    number(
        "operator_time",
        900,
        (0, 30 * DAY),
        "Seconds until an operator orders a fence that the guards have held back.",
    ),
    number("evacuation_time", 30, (0, DAY), "Seconds that an evacuation takes."),
    number(
        "repair_time",
        4 * HOUR,
        (60, 30 * DAY),
        "Seconds from a failure until its host is back.",
    ),
    number(
        "night_share",
        0.33,
        (0, 1),
        "The load at night, as a share of load. This and all that follow are for "
        "power, which also takes duration (7 days there), lifetime (4 hours there), "
        "rack_size, the mean times to failure and the times of a recovery.",
    ),
    number("boot_time", 300, (0, DAY), "Seconds until a woken host takes servers."),
    number("shutdown_time", 60, (0, DAY), "Seconds that a host takes to shut down."),
    number("failed_wake_share", 0.01, (0, 1), "Share of the wakes that fail."),
    number(
        "decision_interval",
        300,
        (10, DAY),
        "Seconds between two decisions of the governor and of parking.",
    ),
]


@dataclasses.dataclass(frozen=True)
class Assumptions:
    extended_share: float
    migration_time: float
    switch_interval: float
    nominal_voltage: float
    extended_voltage: float
    weibull_shape: float
    weibull_scale: float
    duration: float
    load: float
    lifetime: float
    rack_size: int
    extended_mttf: float
    nominal_mttf: float
    failure_shape: float
    rack_hazard: float
    rack_hazard_time: float
    announced_share: float
    min_warning: float
    max_warning: float
    first_error_rate: float
    last_error_rate: float
    bursts: float
    burst_errors: int
    burst_time: float
    detection_time: float
    operator_time: float
    evacuation_time: float
    repair_time: float
    night_share: float
    boot_time: float
    shutdown_time: float
    failed_wake_share: float
    decision_interval: float


def settings(conf: cfg.ConfigOpts) -> Assumptions:
    group = conf[GROUP]
    if group.max_warning < group.min_warning:
        raise BadInput(f"[{GROUP}] max_warning: is below min_warning")
    if group.last_error_rate <= group.first_error_rate:
        raise BadInput(f"[{GROUP}] last_error_rate: must be above first_error_rate")
    return from_group(Assumptions, group)
