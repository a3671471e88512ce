"""The voltage margins at which a host runs."""

import dataclasses
import enum
import math

from nova_uniserver.policy.lifecycle import State

# UniServer's pessimistic mean time to failure at extended margins, in seconds.
EXTENDED_MTTF = 518_400
RISK_PERIOD = 300
#: With the default setback_time, the longest wait is nearly three years.
MAX_DOUBLINGS = 10


class Margins(enum.StrEnum):
    NOMINAL = "nominal"
    EXTENDED = "extended"


@dataclasses.dataclass(frozen=True)
class MarginSettings:
    mode: Margins
    return_to_extended: bool
    #: The mode is nominal, except while the recovery service orders extended margins.
    governed: bool = False
    #: Seconds at nominal margins after a switch back, and after a first setback.
    hold_time: float = 900.0
    setback_time: float = 86400.0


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


@dataclasses.dataclass(frozen=True)
class MarginHistory:
    """How a governed host has fared at extended margins. It stores and publishes it."""

    #: It is at extended margins, or may be. This is stored before the switch.
    exposed: bool = False
    #: How often it has stopped being Reliable at extended margins, or crashed at them.
    setbacks: int = 0
    #: It has not been Reliable since the last setback, so its wait has not begun.
    recovering: bool = False
    nominal_until: float = 0.0

    @property
    def waits_until(self) -> float:
        """The time before which it refuses extended margins."""
        return math.inf if self.recovering else self.nominal_until


def after_state(
    past: MarginHistory, state: State, now: float, settings: MarginSettings
) -> MarginHistory:
    """Return the history of a host that is in this state now.

    The wait after a setback follows the probation, and doubles with each setback.
    """
    if state is not State.RELIABLE and past.exposed and not past.recovering:
        return dataclasses.replace(past, setbacks=past.setbacks + 1, recovering=True)
    if state is State.RELIABLE and past.recovering:
        wait = settings.setback_time * 2 ** min(past.setbacks - 1, MAX_DOUBLINGS)
        return dataclasses.replace(past, recovering=False, nominal_until=now + wait)
    return past


def after_reading(
    past: MarginHistory, found: Margins | None, now: float, settings: MarginSettings
) -> MarginHistory:
    """Return the history of a host that has these margins now. None is unknown."""
    if found is Margins.NOMINAL and past.exposed:
        until = max(past.nominal_until, now + settings.hold_time)
        return dataclasses.replace(past, exposed=False, nominal_until=until)
    return dataclasses.replace(past, exposed=past.exposed or found is Margins.EXTENDED)
