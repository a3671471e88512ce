"""What a host knows of its own health, and the settings by which it judges."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from nova_uniserver.policy import prediction
from nova_uniserver.policy.errors import Component, Condition
from nova_uniserver.policy.health.cells import FaultMap
from nova_uniserver.policy.health.crashes import Crash
from nova_uniserver.policy.health.history import ErrorHistory
from nova_uniserver.policy.health.suspects import Suspect
from nova_uniserver.policy.lifecycle import Cause, State


@dataclasses.dataclass(frozen=True)
class HealthSettings:
    predictor: prediction.Predictor
    bin_width: float
    storm_bins: int
    unreliable_threshold: float
    unavailable_threshold: float
    probation: float
    uncorrected_probation: float
    #: How many errors of a component weigh as one. 1 for those not named.
    tolerances: Mapping[Component, float] = dataclasses.field(default_factory=dict)
    #: The most pages to retire. 0 on a host that does not retire any.
    max_pages: int = 0

    @property
    def longest_probation(self) -> float:
        return max(self.probation, self.uncorrected_probation)

    @property
    def memory(self) -> float:
        """The age from which neither the predictor nor a storm needs a sample."""
        return max(self.predictor.memory, self.storm_bins * self.bin_width)


class ProbationPart(NamedTuple):
    """A part for which the host serves its probation."""

    #: None if that is not known, as after a crash.
    component: Component | None
    part: str = ""


UNKNOWN = ProbationPart(None)


@dataclasses.dataclass(frozen=True, slots=True)
class Health:
    state: State
    since: float
    #: Why the host has this state, as a reason code and in words.
    cause: Cause
    reason: str
    #: When the state improves if nothing happens. Means nothing while Reliable.
    probation_ends: float = 0.0
    histories: Mapping[Component, ErrorHistory] = dataclasses.field(
        default_factory=dict
    )
    #: The part whose errors keep it from being Reliable, if the source named it.
    part: str = ""
    #: Empty unless it serves a probation.
    on_probation: tuple[ProbationPart, ...] = ()
    #: The host is not Reliable while it has any.
    failing: tuple[Condition, ...] = ()
    #: These two outlast a probation. Only a replacement or a reset clears them.
    suspect_parts: tuple[Suspect, ...] = ()
    faults: FaultMap = dataclasses.field(default_factory=FaultMap)
    #: None unless the present boot has followed a crash.
    crash: Crash | None = None
    #: The failing conditions that only raise an alert, because of a stuck cell.
    explained: tuple[Condition, ...] = ()

    @property
    def part_to_replace(self) -> str:
        return self.failing[0].part if self.failing else self.part

    # Most polls make both changes, and dataclasses.replace takes three times as long.
    def with_histories(self, histories: Mapping[Component, ErrorHistory]) -> "Health":
        head = self.state, self.since, self.cause, self.reason
        tail = self.part, self.on_probation, self.failing
        lasting = self.suspect_parts, self.faults
        this_boot = self.crash, self.explained
        return Health(
            *head, self.probation_ends, histories, *tail, *lasting, *this_boot
        )

    def with_probation_end(self, probation_ends: float) -> "Health":
        head = self.state, self.since, self.cause, self.reason
        tail = self.part, self.on_probation, self.failing
        lasting = self.suspect_parts, self.faults
        this_boot = self.crash, self.explained
        return Health(
            *head, probation_ends, self.histories, *tail, *lasting, *this_boot
        )

    def without_probation(self) -> "Health":
        return dataclasses.replace(self, probation_ends=0.0, part="", on_probation=())
