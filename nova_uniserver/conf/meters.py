"""Options for reading the hosts' power and inlet temperature."""

from oslo_config import cfg

from nova_uniserver.conf.types import HOUR, Finite, from_group, number
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.power.meters import MeterSettings

_DEFAULT = MeterSettings()

GROUP = "uniserver_meters"
OPTS = [
    cfg.BoolOpt(
        "enabled",
        default=False,
        help="The recovery service reads the power and the inlet temperature of each "
        "host that has a fence_redfish device.",
    ),
    number(
        "interval",
        _DEFAULT.interval,
        (0.1, HOUR),
        "Seconds between two readings of a host, and between two updates of the "
        "energy saved. A reading expires after three intervals, or a minute if longer.",
    ),
    cfg.Opt(
        "max_inlet_temperature",
        # These bounds refuse a usual limit given in Fahrenheit.
        type=Finite(min=10, max=60),
        help="Degrees Celsius above which a host gets no new servers. Unset, no host "
        "counts as hot.",
    ),
    number(
        "hysteresis",
        _DEFAULT.hysteresis,
        (0, 10),
        "A hot host must cool to this many degrees below max_inlet_temperature.",
    ),
    number(
        "max_hot_share",
        _DEFAULT.max_hot_share,
        (0, 1),
        "If several hosts are hot, and they are more than this share of those with a "
        "reading, they take new servers again, after all other hosts.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> MeterSettings:
    found = from_group(MeterSettings, conf[GROUP])
    if found.max_inlet_temperature is not None and not found.enabled:
        raise BadInput(f"[{GROUP}] max_inlet_temperature: needs enabled = true")
    return found
