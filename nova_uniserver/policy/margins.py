"""The voltage margins at which a host runs."""

import enum
import math

# UniServer's pessimistic mean time to failure at extended margins, in seconds.
EXTENDED_MTTF = 518_400
RISK_PERIOD = 300


class Margins(enum.StrEnum):
    NOMINAL = "nominal"
    EXTENDED = "extended"


def extended_risk() -> float:
    """The chance that extended margins alone fail a host within RISK_PERIOD.

    It is reported, and never compared with the lifecycle's thresholds.
    """
    return -math.expm1(-RISK_PERIOD / EXTENDED_MTTF)
