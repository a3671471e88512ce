"""Options by which a host judges itself."""

from oslo_config import cfg

from nova_uniserver.conf import pages, plugins
from nova_uniserver.conf.types import DAY, from_group, number, whole
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component
from nova_uniserver.policy.health.model import HealthSettings

PREDICTORS = "nova_uniserver.predictors"

GROUP = "uniserver"
OPTS = [
    number(
        "poll_interval", 10, (0.01, 3600), "Seconds between two polls of the sources."
    ),
    cfg.StrOpt(
        "predictor",
        default="spread",
        help="The predictor: spread, trend, bucket, flipflop, or another plug-in in "
        f"{PREDICTORS}.",
    ),
    number(
        "bin_width",
        3600,
        (0.01, DAY),
        "Seconds in one bin of error counts. Uncorrected errors less than this "
        "after the first one count as the same fault.",
    ),
    number(
        "errors_per_failure",
        100,
        (0.001, 1e12),
        "Errors that scale the risk: with E errors expected, "
        "risk = 1 - exp(-E / errors_per_failure).",
    ),
    number(
        "unreliable_threshold",
        0.0198,
        (1e-9, 1),
        "Risk from which a host is Unreliable. The defaults put it at 2 expected "
        "errors.",
    ),
    number(
        "unavailable_threshold",
        0.9,
        (1e-9, 1),
        "Risk from which a host whose errors go on is Unavailable. At least "
        "unreliable_threshold. The defaults put it at 230 expected errors.",
    ),
    number(
        "pcie_tolerance",
        20_000,
        (0.001, 1e12),
        "Corrected PCIe errors that weigh as much as one in memory, which multiplies "
        "every threshold for PCIe. Some sound cards log one every few seconds.",
    ),
    number(
        "disk_tolerance",
        2,
        (0.001, 1e12),
        "The same for a disk's reallocated and pending sectors.",
    ),
    whole(
        "storm_bins",
        3,
        (1, 1000),
        "Bins, counted back from now, that must each hold errors before risk makes "
        "a host Unavailable.",
    ),
    number(
        "probation",
        DAY,
        (0.01, 366 * DAY),
        "Seconds that the risk must stay below the threshold of a host's state "
        "before that state improves by one step.",
    ),
    number(
        "uncorrected_probation",
        7 * DAY,
        (0.01, 366 * DAY),
        "Seconds after an uncorrected error in which a host's state cannot improve.",
    ),
]


def settings(conf: cfg.ConfigOpts, predictor: str | None = None) -> HealthSettings:
    """Return the settings, with the configured predictor or with the named one."""
    group = conf[GROUP]
    if group.unavailable_threshold < group.unreliable_threshold:
        raise BadInput(
            f"[{GROUP}] unavailable_threshold: {group.unavailable_threshold} must be "
            f"at least unreliable_threshold ({group.unreliable_threshold})"
        )
    build = plugins.load(
        PREDICTORS, predictor or group.predictor, f"[{GROUP}] predictor"
    )
    by_kind = {
        Component.PCIE: group.pcie_tolerance,
        Component.DISK: group.disk_tolerance,
    }
    return from_group(
        HealthSettings,
        group,
        predictor=build(conf),
        tolerances=by_kind,
        max_pages=conf[pages.GROUP].max_pages,
    )
