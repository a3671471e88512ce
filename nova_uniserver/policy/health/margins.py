"""The voltage margins at which a host runs."""

import dataclasses
import enum
import math

from nova_uniserver.policy.lifecycle import State

# UniServer's pessimistic mean time to failure at extended margins, in seconds.
EXTENDED_MTTF = 518_400
RISK_PERIOD = 300


class Margins(enum.StrEnum):
    NOMINAL = "nominal"
    EXTENDED = "extended"


@dataclasses.dataclass(frozen=True)
class MarginSettings:
    mode: Margins
    return_to_extended: bool


def extended_risk(mttf: float) -> float:
    """Return the chance that extended margins alone fail a host within RISK_PERIOD.

    It is reported, and never compared with the lifecycle's thresholds.
    """
    return -math.expm1(-RISK_PERIOD / mttf)


def target_margins(
    now: Margins | None, state: State, retreated: bool, settings: MarginSettings
) -> Margins:
    """Return the margins to switch to. now is None if they cannot be read.

    A host that has retreated to nominal margins returns to extended ones only with
    return_to_extended, or when an operator switches them.
    """
    if state is not State.RELIABLE or settings.mode is Margins.NOMINAL:
        return Margins.NOMINAL
    if retreated and not settings.return_to_extended:
        return now or Margins.NOMINAL
    # Without a read-back nobody would know where a switch has led.
    return Margins.EXTENDED if now else Margins.NOMINAL
