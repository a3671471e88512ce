"""One of Nova's services, as the compute API shows it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

COMPUTE = "nova-compute"


@dataclasses.dataclass(frozen=True, slots=True)
class Service:
    id: str
    host: str
    binary: str
    #: Its updated_at, which changes with each heartbeat and each edit by an operator.
    stamp: str | None
    #: Whether Nova shows it as up, by its own service_down_time.
    up: bool
    disabled: bool
    forced_down: bool
    zone: str | None = None
    disabled_reason: str | None = None

    @classmethod
    def from_view(cls, view: Mapping[str, Any]) -> Self:
        return cls(
            id=view["id"],
            host=view["host"],
            binary=view["binary"],
            stamp=view["updated_at"],
            up=view["state"] == "up",
            disabled=view["status"] == "disabled",
            forced_down=view["forced_down"],
            zone=view["zone"],
            disabled_reason=view["disabled_reason"],
        )

    @property
    def disabled_by_operator(self) -> bool:
        """Whether it is disabled, but not by Nova, which does so if libvirt is down."""
        return self.disabled and not (self.disabled_reason or "").startswith("AUTO: ")
