"""The stages through which a host is parked and woken."""

import enum


class ParkingStage(enum.StrEnum):
    #: It is in use. The mark only remembers its cycles and failures.
    ON = "on"
    EMPTYING = "emptying"
    SHUTTING_DOWN = "shutting down"
    PARKED = "parked"
    WAKING = "waking"

    @property
    def off(self) -> bool:
        """Whether the host has read off, and has sent no heartbeat since."""
        return self in (ParkingStage.PARKED, ParkingStage.WAKING)

    @property
    def may_be_off(self) -> bool:
        return self.off or self is ParkingStage.SHUTTING_DOWN
